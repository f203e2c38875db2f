// Merges commits into their entries. Points are appended, and an entry's arrays are written again
// only once those have piled up. Its bounds follow the arrays, so each rewrite makes later commits
// smaller, and the next rewrite later. Replicas take turns only on the entries' rows and rewrites.
#include <deque>
#include <random>
#include <unordered_map>

#include "absl/hash/hash.h"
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
  int64_t point_bytes = 0;   // Of those.
  bool is_appended = false;  // Their points are in a piece, which the entry's row has yet to count.
};
// In the order of the entries, so that two commits never wait for each other's locks.
using AdditionsById = std::map<int64_t, Additions>;

// Above 0, and below 2^53 for the sake of JSON.
int64_t RandomNumber() {
  std::random_device random;
  return std::uniform_int_distribution<int64_t>(1, int64_t{1} << 52)(random);
}

absl::Status ObservedAnew() {
  return absl::UnavailableError(
      "it was deleted and observed anew meanwhile; send its batches again");
}

bool NeedsRewrite(const Additions& additions, const EntryRow& entry) {
  return !additions.whole.empty() || entry.point_pieces >= kMaxPointPieces ||
         entry.point_bytes + additions.point_bytes >
             entry.header.width() * kMaxPointBytesPerChannel;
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
  if (!additions.is_appended) {
    for (const Delta::Widening* each : additions.widenings) wire::Widen(each->points, merged);
  }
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

// It needs no lock, as `number` is this transaction's own.
absl::Status AppendPoints(Transaction& sql, int64_t entry, int64_t number, Additions& additions) {
  std::string points;
  points.reserve(additions.point_bytes);
  for (const Delta::Widening* each : additions.widenings) points += each->points;
  additions.is_appended = true;
  return WritePiece(sql, {entry, PieceKind::kPoints, number}, points);
}

// `pieces` are its own, if it needs a rewrite.
absl::Status MergeInto(Transaction& sql, int64_t piece_number, Additions& additions,
                       std::vector<Row> pieces, EntryRow& entry) {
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
  const bool needs_rewrite = NeedsRewrite(additions, entry);
  if (!needs_rewrite && !additions.is_appended && additions.point_bytes > 0)
    RETURN_IF_ERROR(AppendPoints(sql, entry.id, piece_number, additions));
  if (additions.is_appended) {
    ++entry.point_pieces;
    entry.point_bytes += additions.point_bytes;
  }
  if (needs_rewrite) RETURN_IF_ERROR(Rewrite(sql, additions, std::move(pieces), entry));
  if (!counted.empty()) wire::AddRowCounts(counted, entry.header);
  if (entry.header.row_counts_size() > wire::kMaxItems) {
    return Invalid(
        "its channels would be in %d ranges with rows of their own, beyond the limit of %d; "
        "observe wider shards",
        entry.header.row_counts_size(), wire::kMaxItems);
  }
  // Random, so that an entry that was deleted and observed again does not repeat a revision.
  if (entry.revision++ == 0) entry.origin = entry.revision = RandomNumber();
  return entry.Save(sql);
}

// Ranks send alike parts, whose entries are looked up once.
absl::StatusOr<AdditionsById> Gather(SessionScope& scope, const std::vector<const Delta*>& deltas) {
  std::deque<Registration> kinds;
  std::vector<const Registration*> wanted;
  std::deque<Additions> of_kinds;
  using Name = std::pair<int, absl::string_view>;  // A role and a layer, as the deltas hold them.
  std::unordered_map<Name, size_t, absl::Hash<Name>> last_kinds;
  const auto additions_for = [&](const v1::EntryKey& key, const std::vector<std::string>& aliases,
                                 const StatisticsSpec& spec) -> Additions& {
    const auto [place, is_new] = last_kinds.try_emplace({key.role(), key.layer()});
    size_t& kind = place->second;
    if (is_new || kinds[kind].aliases != aliases || kinds[kind].spec != spec) {
      kind = kinds.size();
      wanted.push_back(&kinds.emplace_back(Registration{key, aliases, spec}));
      of_kinds.emplace_back();
    }
    return of_kinds[kind];
  };
  for (const Delta* delta : deltas) {
    for (const auto& [name, part] : delta->parts)
      additions_for(part.key, part.aliases, part.statistics.spec).whole.push_back(&part);
    for (const Delta::Widening& each : delta->widenings)
      additions_for(each.entry.key, each.entry.aliases, each.entry.spec).widenings.push_back(&each);
  }
  // An entry may have been deleted since its batches were accepted.
  ASSIGN_OR_RETURN(const std::vector<Registered> entries, RegisterEntries(scope, wanted));
  AdditionsById by_id;
  for (size_t kind = 0; kind < kinds.size(); ++kind) {
    if (!entries[kind].conflict.ok())
      return Within(wire::KeyLabel(kinds[kind].key), ObservedAnew());
    Additions& own = by_id[entries[kind].id];
    std::ranges::copy(of_kinds[kind].whole, std::back_inserter(own.whole));
    for (const Delta::Widening* each : of_kinds[kind].widenings) {
      own.widenings.push_back(each);
      own.point_bytes += std::ssize(each->points);
    }
  }
  return by_id;
}

// Most of a commit's work is to write its points, which replicas can do side by side. A rewrite
// would take them in, so they wait if one is due.
absl::Status AppendAhead(Transaction& sql, int64_t piece_number, AdditionsById& additions) {
  std::vector<Parameter> ids;
  for (const auto& [id, own] : additions) {
    if (own.point_bytes > 0) ids.emplace_back(id);
  }
  ASSIGN_OR_RETURN(const auto rows, ReadEntryRows(sql, ids, /*lock=*/false));
  for (const Row& row : rows) {
    ASSIGN_OR_RETURN(const EntryRow entry, EntryRow::From(row));
    Additions& own = additions[entry.id];
    if (!NeedsRewrite(own, entry)) RETURN_IF_ERROR(AppendPoints(sql, entry.id, piece_number, own));
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status MergeEntries(SessionScope& scope, const std::vector<const Delta*>& deltas) {
  ASSIGN_OR_RETURN(AdditionsById additions, Gather(scope, deltas));
  const int64_t piece_number = RandomNumber();
  RETURN_IF_ERROR(AppendAhead(scope.sql, piece_number, additions));

  std::vector<Parameter> all;
  all.reserve(additions.size());
  for (const auto& [id, own] : additions) all.emplace_back(id);
  ASSIGN_OR_RETURN(const auto rows, ReadEntryRows(scope.sql, all, /*lock=*/true));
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
      const absl::Status status = MergeInto(scope.sql, piece_number, additions[entry.id],
                                            std::move(pieces[entry.id]), entry);
      if (!status.ok()) return Within(entry.label(), status);
    }
  }
  return absl::OkStatus();
}

}  // namespace quantd::server
