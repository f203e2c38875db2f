// The store's entries: their names and shapes, and reading them.
#include <set>

#include "absl/strings/str_cat.h"
#include "kernels/base/text.h"
#include "proto/bounds.h"
#include "proto/statistics.h"
#include "proto/wire.h"
#include "server/store/entry_row.h"
#include "server/store/pieces.h"

namespace quantd::server {
namespace {

// Its columns, unchecked, so that a damaged one can be deleted.
absl::StatusOr<std::optional<Row>> FindRow(SessionScope& scope, v1::EntryKey::Role role,
                                           const std::string& layer) {
  ASSIGN_OR_RETURN(
      auto rows,
      scope.sql.Query(absl::StrCat("SELECT ", EntryRow::kColumns,
                                   " FROM entry_names n JOIN entries e ON e.id = n.entry "
                                   "WHERE n.session = $1 AND n.name = $2"),
                      {scope.id, StoredName(role, layer)}));
  if (rows.empty()) return std::nullopt;
  return std::move(rows[0]);
}

absl::StatusOr<std::optional<EntryRow>> FindEntry(SessionScope& scope, v1::EntryKey::Role role,
                                                  const std::string& layer) {
  ASSIGN_OR_RETURN(const std::optional<Row> row, FindRow(scope, role, layer));
  if (!row) return std::nullopt;
  return EntryRow::From(*row);
}

absl::StatusOr<v1::Entry> ToEntry(SessionScope& scope, const EntryRow& row,
                                  bool with_aliases = true) {
  v1::Entry entry;
  *entry.mutable_key() = KeyOf(row.name);
  entry.set_revision(row.revision);
  *entry.mutable_header() = row.header;
  if (!with_aliases) return entry;
  ASSIGN_OR_RETURN(const auto aliases,
                   scope.sql.Query("SELECT name FROM entry_names WHERE entry = $1 AND name <> $2 "
                                   "ORDER BY name",
                                   {row.id, row.name}));
  for (const Row& alias : aliases) entry.add_aliases(KeyOf(alias[0].bytes).layer());
  return entry;
}

absl::StatusOr<std::string> ReadData(Transaction& sql, const EntryRow& row) {
  if (row.point_pieces > 0) {
    ASSIGN_OR_RETURN(const Statistics statistics, row.Load(sql));
    return wire::StatisticsData(statistics);
  }
  ASSIGN_OR_RETURN(std::string data, ReadPiece(sql, {row.id, PieceKind::kArrays}));
  ASSIGN_OR_RETURN(const StatisticsSpec spec, wire::SpecOf(row.header));
  RETURN_IF_ERROR(AppendGramPieces(sql, row.id, spec.gram_size(), data));
  return data;
}

absl::StatusOr<std::vector<v1::Bounds>> BoundsOf(SessionScope& scope,
                                                 std::span<const v1::EntryKey> entries) {
  std::vector<std::string> names;
  for (const v1::EntryKey& key : entries) names.push_back(StoredName(key.role(), key.layer()));
  ASSIGN_OR_RETURN(
      auto rows,
      QueryEach(scope.sql,
                "SELECT n.name, e.id, e.revision, p.checksum, p.data FROM entry_names n "
                "JOIN entries e ON e.id = n.entry JOIN pieces p ON p.entry = e.id AND p.kind = $2 "
                "WHERE n.session = $1 AND n.name IN ()",
                {scope.id, static_cast<int64_t>(PieceKind::kBounds)},
                std::vector<Parameter>(names.begin(), names.end())));
  std::vector<v1::Bounds> bounds(entries.size());
  for (Row& row : rows) {
    const size_t index = std::ranges::find(names, row[0].bytes) - names.begin();
    RETURN_IF_ERROR(
        Within(wire::KeyLabel(entries[index]),
               CheckPiece({row[1].integer, PieceKind::kBounds}, row[3].integer, row[4].bytes)));
    bounds[index].set_revision(row[2].integer);
    bounds[index].set_data(std::move(row[4].bytes));
  }
  return bounds;
}

// As one more part of an entry that exists.
absl::StatusOr<Registered> Join(SessionScope& scope, const EntryRow& entry,
                                const StatisticsSpec& wanted) {
  ASSIGN_OR_RETURN(const StatisticsSpec spec, wire::SpecOf(entry.header));
  absl::Status fits = spec.Accepts(wanted, scope.session.options().ragged());
  if (!fits.ok()) return Registered{std::move(fits)};
  const int64_t bytes = wire::StatisticsDataSize(wanted);
  if (bytes > entry.bytes) scope.grown[entry.id] = std::max(scope.grown[entry.id], bytes);
  return Registered{absl::OkStatus(), entry.id};
}

absl::StatusOr<Registered> AddEntry(SessionScope& scope, const Registration& wanted) {
  const std::string name = StoredName(wanted.key.role(), wanted.key.layer());
  const std::string header = wire::ToHeader(wanted.spec).SerializeAsString();
  const int64_t bytes = wire::StatisticsDataSize(wanted.spec);
  ASSIGN_OR_RETURN(
      const auto rows,
      scope.sql.Query("INSERT INTO entries (session, name, revision, header, bytes, checksum) "
                      "VALUES ($1, $2, 0, $3, $4, $5) RETURNING id",
                      {scope.id, name, Blob{header}, bytes, EntryChecksum(name, 0, header, 0, 0)}));
  scope.grown[rows[0][0].integer] = bytes;
  return Registered{absl::OkStatus(), rows[0][0].integer};
}

absl::StatusOr<Registered> RegisterEntry(SessionScope& scope, const Registration& wanted,
                                         bool holds_names = false) {
  const v1::EntryKey::Role role = wanted.key.role();
  std::vector<std::string> layers = {wanted.key.layer()};
  layers.insert(layers.end(), wanted.aliases.begin(), wanted.aliases.end());
  std::optional<EntryRow> existing;
  std::set<std::string> unnamed;
  for (const std::string& layer : layers) {
    ASSIGN_OR_RETURN(std::optional<EntryRow> found, FindEntry(scope, role, layer));
    if (!found) {
      unnamed.insert(layer);
    } else if (existing && existing->id != found->id) {
      return Registered{Invalid(
          "its alias %s has statistics of its own; give the same aliases with every batch, or "
          "delete those statistics",
          Quote(layer))};
    } else {
      existing = std::move(found);
    }
  }
  if (!unnamed.empty() && !holds_names) {
    // Another writer may be adding the same names, so wait for it and look again.
    RETURN_IF_ERROR(scope.Lock("names"));
    return RegisterEntry(scope, wanted, /*holds_names=*/true);
  }

  if (!unnamed.empty()) {
    v1::Entry named;
    if (existing) {
      ASSIGN_OR_RETURN(named, ToEntry(scope, *existing));
    }
    named.clear_header();
    named.mutable_aliases()->Add(unnamed.begin(), unnamed.end());
    if (named.ByteSizeLong() > wire::kMaxRecordBytes) {
      return Registered{
          Invalid("its aliases would take %d bytes, beyond the limit of %d; observe some apart",
                  named.ByteSizeLong(), wire::kMaxRecordBytes)};
    }
  }

  ASSIGN_OR_RETURN(Registered registered,
                   existing ? Join(scope, *existing, wanted.spec) : AddEntry(scope, wanted));
  if (!registered.conflict.ok()) return registered;
  scope.added_names += std::ssize(unnamed);
  for (const std::string& layer : unnamed) {
    RETURN_IF_ERROR(
        scope.sql.Defer("INSERT INTO entry_names (session, name, entry) VALUES ($1, $2, $3)",
                        {scope.id, StoredName(role, layer), registered.id}));
  }
  return registered;
}

// For each, the entry that already has all of its names, or 0.
absl::StatusOr<std::vector<int64_t>> IdsOfNamed(SessionScope& scope,
                                                std::span<const Registration* const> wanted) {
  std::vector<std::string> names;
  for (const Registration* each : wanted) {
    names.push_back(StoredName(each->key.role(), each->key.layer()));
    for (const std::string& alias : each->aliases)
      names.push_back(StoredName(each->key.role(), alias));
  }
  ASSIGN_OR_RETURN(
      const auto rows,
      QueryEach(scope.sql, "SELECT name, entry FROM entry_names WHERE session = $1 AND name IN ()",
                {scope.id}, std::vector<Parameter>(names.begin(), names.end())));
  std::map<absl::string_view, int64_t> by_name;
  for (const Row& row : rows) by_name[row[0].bytes] = row[1].integer;
  std::vector<int64_t> ids;
  auto name = names.begin();
  for (const Registration* each : wanted) {
    int64_t id = by_name[*name++];
    for (size_t i = 0; i < each->aliases.size(); ++i) {
      if (by_name[*name++] != id) id = 0;
    }
    ids.push_back(id);
  }
  return ids;
}

}  // namespace

// All ranks but the first find what they want, so that is looked for in bulk.
absl::StatusOr<std::vector<Registered>> RegisterEntries(
    SessionScope& scope, std::span<const Registration* const> wanted) {
  std::vector<Registered> all;
  while (all.size() < wanted.size()) {
    const auto few =
        wanted.subspan(all.size(), std::min(kQueriedAtOnce, wanted.size() - all.size()));
    ASSIGN_OR_RETURN(const std::vector<int64_t> ids, IdsOfNamed(scope, few));
    ASSIGN_OR_RETURN(const auto rows,
                     ReadEntryRows(scope.sql, std::vector<Parameter>(ids.begin(), ids.end()),
                                   /*lock=*/false));
    for (size_t i = 0; i < few.size(); ++i) {
      const auto row = std::ranges::find(rows, ids[i], EntryRow::IdOf);
      if (row == rows.end()) {
        ASSIGN_OR_RETURN(all.emplace_back(), RegisterEntry(scope, *few[i]));
      } else {
        ASSIGN_OR_RETURN(const EntryRow entry, EntryRow::From(*row));
        ASSIGN_OR_RETURN(all.emplace_back(), Join(scope, entry, few[i]->spec));
      }
    }
  }
  return all;
}

absl::StatusOr<std::vector<absl::Status>> Store::Register(
    const SessionKey& key, const std::vector<Registration>& entries) {
  std::vector<const Registration*> wanted;
  wanted.reserve(entries.size());
  for (const Registration& each : entries) wanted.push_back(&each);
  ASSIGN_OR_RETURN(std::vector<Registered> registered,
                   FromSession<std::vector<Registered>>(
                       *database_, key, Access::kWrite,
                       [&](SessionScope& scope) { return RegisterEntries(scope, wanted); }));
  std::vector<absl::Status> verdicts;
  verdicts.reserve(registered.size());
  for (Registered& each : registered) verdicts.push_back(std::move(each.conflict));
  return verdicts;
}

absl::StatusOr<std::optional<Store::StoredEntry>> Store::ReadEntry(const SessionKey& key,
                                                                   const v1::EntryKey& entry,
                                                                   bool with_data) {
  using Found = std::optional<StoredEntry>;
  return FromSession<Found>(
      *database_, key, Access::kRead, [&](SessionScope& scope) -> absl::StatusOr<Found> {
        ASSIGN_OR_RETURN(const auto row, FindEntry(scope, entry.role(), entry.layer()));
        if (!row || row->revision == 0) return std::nullopt;
        StoredEntry stored;
        ASSIGN_OR_RETURN(stored.entry, ToEntry(scope, *row, with_data));
        if (with_data) {
          ASSIGN_OR_RETURN(stored.data, Within(row->label(), ReadData(scope.sql, *row)));
        }
        return stored;
      });
}

absl::StatusOr<std::vector<v1::Bounds>> Store::ReadBounds(const SessionKey& key,
                                                          std::span<const v1::EntryKey> entries) {
  return FromSession<std::vector<v1::Bounds>>(
      *database_, key, Access::kRead,
      [&](SessionScope& scope) { return BoundsOf(scope, entries); });
}

absl::StatusOr<Page<v1::Entry>> Store::ListEntries(const SessionKey& key, const PageRequest& page) {
  return FromSession<Page<v1::Entry>>(*database_, key, Access::kRead, [&](SessionScope& scope) {
    return MakePage<v1::Entry>(
        scope.sql.Query(absl::StrCat("SELECT ", EntryRow::kColumns,
                                     " FROM entries e WHERE session = $1 "
                                     "AND name > $2 AND revision <> 0 ORDER BY name LIMIT $3"),
                        {scope.id, page.after, page.size + 1}),
        page, [&](const Row& row) -> absl::StatusOr<v1::Entry> {
          ASSIGN_OR_RETURN(const EntryRow entry, EntryRow::From(row));
          return ToEntry(scope, entry);
        });
  });
}

absl::Status Store::DeleteEntries(const SessionKey& key, const std::vector<v1::EntryKey>& entries) {
  return InSession(
      *database_, key, Access::kWrite,
      [&](SessionScope& scope) {
        std::vector<int64_t> ids;
        for (const v1::EntryKey& entry : entries) {
          ASSIGN_OR_RETURN(const std::optional<Row> row,
                           FindRow(scope, entry.role(), entry.layer()));
          if (!row) return NoSuchEntry(key, entry);
          ids.push_back(EntryRow::IdOf(*row));
        }
        for (const int64_t id : ids) {
          RETURN_IF_ERROR(scope.sql.Execute("DELETE FROM entries WHERE id = $1", {id}));
        }
        return absl::OkStatus();
      },
      LockMode::kExclusive);
}

absl::Status Store::Unregister(const SessionKey& key, const std::vector<v1::EntryKey>& entries) {
  return InSession(
      *database_, key, Access::kWrite,
      [&](SessionScope& scope) {
        for (const v1::EntryKey& entry : entries) {
          RETURN_IF_ERROR(scope.sql.Execute(
              "DELETE FROM entries WHERE session = $1 AND name = $2 AND revision = 0",
              {scope.id, StoredName(entry.role(), entry.layer())}));
        }
        return absl::OkStatus();
      },
      LockMode::kExclusive);
}

absl::Status NoSuchEntry(const SessionKey& key, const v1::EntryKey& entry) {
  return Error(absl::StatusCode::kNotFound,
               "session %s has no statistics for %s; list its entries to see what it has",
               Quote(key.name), wire::KeyLabel(entry));
}

}  // namespace quantd::server
