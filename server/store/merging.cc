// Merges commits into their entries. Points are appended, and an entry's arrays are written again
// only once those have piled up. Its bounds follow the arrays, so each rewrite makes later commits
// smaller, and the next rewrite later.
#include <random>
#include <unordered_map>

#include "absl/hash/hash.h"
#include "absl/strings/str_cat.h"
#include "proto/bounds.h"
#include "proto/statistics.h"
#include "proto/wire.h"
#include "server/store/entry_row.h"
#include "server/store/pieces.h"

namespace quantd::server {
namespace {

constexpr int64_t kMaxPointPieces = 64;
// More would save rewrites, but leave the bounds so stale that ranks send more than that saves.
constexpr int64_t kMaxPointBytesPerChannel = 2 * wire::kRangeBytes;
// Entries are read a few at a time, so that the database writes one while we merge the next.
constexpr int64_t kBytesReadAtOnce = 3 << 20;

struct Additions {
  std::vector<const Delta::Part*> whole;
  std::vector<const Delta::Widening*> widenings;
};

// Random, so that an entry that was deleted and observed again does not repeat
// a revision. It stays below 2^53 for the sake of JSON.
int64_t FirstRevision() {
  std::random_device random;
  return std::uniform_int_distribution<int64_t>(1, int64_t{1} << 52)(random);
}

absl::Status ObservedAnew() {
  return absl::UnavailableError(
      "it was deleted and observed anew meanwhile; send its batches again");
}

bool NeedsRewrite(const Additions& additions, const EntryRow& entry) {
  int64_t point_bytes = entry.point_bytes;
  for (const Delta::Widening* each : additions.widenings) point_bytes += std::ssize(each->points);
  return !additions.whole.empty() || entry.point_pieces >= kMaxPointPieces ||
         point_bytes > entry.header.width() * kMaxPointBytesPerChannel;
}

void Merge(const Delta::Part& part, Statistics& merged) {
  if (!part.counts) return merged.Merge(part.statistics);
  Statistics counted = part.statistics;
  wire::SetRows(*part.counts, counted);
  merged.Merge(counted);
}

absl::Status Rewrite(Transaction& sql, const Additions& additions, std::vector<Row> pieces,
                     EntryRow& entry) {
  const bool is_new = entry.revision == 0;
  const bool has_gram = entry.header.gram();
  if (has_gram) {
    std::vector<const Statistics*> grams;
    grams.reserve(additions.whole.size());
    for (const Delta::Part* part : additions.whole) grams.push_back(&part->statistics);
    RETURN_IF_ERROR(AddToGramPieces(sql, entry.id, is_new, grams));
  }
  Statistics merged;
  std::string before;
  if (is_new) {
    StatisticsSpec spec = additions.whole[0]->statistics.spec;
    spec.gram = false;
    merged = Statistics::Empty(spec);
  } else {
    ASSIGN_OR_RETURN(merged, entry.Load(std::exchange(pieces, {})));
    if (entry.point_pieces == 0) before = wire::StatisticsData(merged);
  }
  for (const Delta::Part* part : additions.whole) Merge(*part, merged);
  for (const Delta::Widening* each : additions.widenings) wire::Widen(each->points, merged);
  const std::string arrays = wire::StatisticsData(merged);
  merged.spec.gram = has_gram;
  entry.header = wire::ToHeader(merged);
  if (arrays == before) return absl::OkStatus();

  RETURN_IF_ERROR(WritePiece(sql, {entry.id, PieceKind::kArrays}, arrays));
  if (!is_new) {
    RETURN_IF_ERROR(sql.Defer("DELETE FROM pieces WHERE entry = $1 AND kind IN ($2, $3)",
                              {entry.id, static_cast<int64_t>(PieceKind::kPoints),
                               static_cast<int64_t>(PieceKind::kBounds)}));
  }
  entry.point_pieces = entry.point_bytes = 0;
  const std::string bounds = wire::BoundsOf(merged);
  if (bounds.empty()) return absl::OkStatus();
  return WritePiece(sql, {entry.id, PieceKind::kBounds}, bounds);
}

absl::Status AppendPoints(Transaction& sql, const Additions& additions, EntryRow& entry) {
  std::string points;
  for (const Delta::Widening* each : additions.widenings) points += each->points;
  if (points.empty()) return absl::OkStatus();
  entry.point_bytes += std::ssize(points);
  return WritePiece(sql, {entry.id, PieceKind::kPoints, entry.point_pieces++}, points);
}

// `pieces` are its own, if it needs a rewrite.
absl::Status MergeInto(Transaction& sql, const Additions& additions, std::vector<Row> pieces,
                       EntryRow& entry) {
  ASSIGN_OR_RETURN(const StatisticsSpec spec, wire::SpecOf(entry.header));
  std::vector<const v1::StatisticsHeader*> counted;
  for (const Delta::Widening* widening : additions.widenings) {
    // Otherwise the bounds that its other ranges lay within are gone.
    if (entry.revision == 0 || widening->revision < entry.origin ||
        widening->revision > entry.revision || widening->entry.spec != spec) {
      return ObservedAnew();
    }
    counted.push_back(&widening->header);
  }
  RETURN_IF_ERROR(NeedsRewrite(additions, entry) ? Rewrite(sql, additions, std::move(pieces), entry)
                                                 : AppendPoints(sql, additions, entry));
  if (!counted.empty()) wire::AddRowCounts(counted, entry.header);
  if (entry.header.row_counts_size() > wire::kMaxItems) {
    return Invalid(
        "its channels would be in %d ranges with rows of their own, beyond the limit of %d; "
        "observe wider shards",
        entry.header.row_counts_size(), wire::kMaxItems);
  }
  if (entry.revision++ == 0) entry.origin = entry.revision = FirstRevision();
  return entry.Save(sql);
}

// Finds entries for the parts of many deltas. Ranks send alike ones, which are looked up once.
class EntryIds {
 public:
  explicit EntryIds(SessionScope& scope) : scope_(scope) {}

  // Widenings are of entries that exist, so their names can be looked up together.
  absl::Status LookUp(const std::vector<Delta::Widening>& widenings) {
    std::vector<const Registration*> wanted;
    std::vector<std::string> names;
    for (const Delta::Widening& each : widenings) {
      if (known_.contains({each.entry.key.role(), each.entry.key.layer()})) continue;
      wanted.push_back(&each.entry);
      std::ranges::move(NamesOf(each.entry), std::back_inserter(names));
    }
    ASSIGN_OR_RETURN(
        const auto rows,
        QueryEach(scope_.sql,
                  "SELECT name, entry FROM entry_names WHERE session = $1 AND name IN ()",
                  {scope_.id}, std::vector<Parameter>(names.begin(), names.end())));
    std::map<std::string, int64_t> ids;
    for (const Row& row : rows) ids[row[0].bytes] = row[1].integer;
    for (const Registration* entry : wanted) {
      const std::vector<std::string> own = NamesOf(*entry);
      if (std::ranges::all_of(own,
                              [&](const std::string& name) { return ids[name] == ids[own[0]]; }))
        known_[{entry->key.role(), entry->key.layer()}] = {*entry, ids[own[0]]};
    }
    return absl::OkStatus();
  }

  absl::StatusOr<int64_t> Of(const v1::EntryKey& key, const std::vector<std::string>& aliases,
                             const StatisticsSpec& spec) {
    auto& [last, id] = known_[{key.role(), key.layer()}];
    if (id != 0 && last.aliases == aliases && last.spec == spec) return id;
    last = {key, aliases, spec};
    // The entry may have been deleted since its batches were accepted.
    ASSIGN_OR_RETURN(const Registered entry, RegisterEntry(scope_, last));
    if (!entry.conflict.ok()) return Within(wire::KeyLabel(key), ObservedAnew());
    return id = entry.id;
  }

 private:
  using Name = std::pair<int, absl::string_view>;

  static std::vector<std::string> NamesOf(const Registration& entry) {
    std::vector<std::string> names = {StoredName(entry.key.role(), entry.key.layer())};
    for (const std::string& alias : entry.aliases)
      names.push_back(StoredName(entry.key.role(), alias));
    return names;
  }

  SessionScope& scope_;
  // By role and layer, as the deltas hold them.
  std::unordered_map<Name, std::pair<Registration, int64_t>, absl::Hash<Name>> known_;
};

}  // namespace

absl::Status MergeEntries(SessionScope& scope, const std::vector<const Delta*>& deltas) {
  // In the order of the entries, so that two commits never wait for each other's locks.
  std::map<int64_t, Additions> additions;
  EntryIds ids(scope);
  for (const Delta* delta : deltas) {
    for (const auto& [name, part] : delta->parts) {
      ASSIGN_OR_RETURN(const int64_t id, ids.Of(part.key, part.aliases, part.statistics.spec));
      additions[id].whole.push_back(&part);
    }
  }
  // Only now, since this does not check their shapes, as whole parts need.
  for (const Delta* delta : deltas) {
    RETURN_IF_ERROR(ids.LookUp(delta->widenings));
    for (const Delta::Widening& each : delta->widenings) {
      ASSIGN_OR_RETURN(const int64_t id,
                       ids.Of(each.entry.key, each.entry.aliases, each.entry.spec));
      additions[id].widenings.push_back(&each);
    }
  }
  std::vector<Parameter> all;
  all.reserve(additions.size());
  for (const auto& [id, own] : additions) all.emplace_back(id);
  const std::string select =
      absl::StrCat("SELECT ", EntryRow::kColumns, " FROM entries e WHERE id IN () ORDER BY id",
                   scope.sql.dialect().for_update);
  ASSIGN_OR_RETURN(const auto rows, QueryEach(scope.sql, select, {}, all));
  if (rows.size() < all.size())
    return absl::UnavailableError("the session has just expired; try again");
  for (auto row = rows.begin(); row != rows.end();) {
    std::vector<EntryRow> entries;
    std::vector<Parameter> to_read;
    for (int64_t bytes = 0; row != rows.end(); ++row) {
      ASSIGN_OR_RETURN(EntryRow entry, EntryRow::From(*row));
      const bool is_read = entry.revision != 0 && NeedsRewrite(additions[entry.id], entry);
      if (is_read) bytes += entry.bytes + entry.point_bytes;
      if (bytes > kBytesReadAtOnce && !entries.empty()) break;
      if (is_read) to_read.emplace_back(entry.id);
      entries.push_back(std::move(entry));
    }
    ASSIGN_OR_RETURN(auto pieces, ReadPieces(scope.sql, to_read));
    for (EntryRow& entry : entries) {
      const absl::Status status =
          MergeInto(scope.sql, additions[entry.id], std::move(pieces[entry.id]), entry);
      if (!status.ok()) return Within(entry.label(), status);
    }
  }
  return absl::OkStatus();
}

}  // namespace quantd::server
