#include "server/store/entry_row.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "proto/bounds.h"
#include "proto/statistics.h"
#include "proto/wire.h"
#include "server/store/pieces.h"

namespace quantd::server {

std::string StoredName(v1::EntryKey::Role role, const std::string& layer) {
  return absl::StrCat(wire::RoleName(role), ":", layer);
}

v1::EntryKey KeyOf(const std::string& stored_name) {
  const size_t colon = stored_name.find(':');
  return wire::MakeKey(
      stored_name.substr(colon + 1),
      wire::RoleNamed(stored_name.substr(0, colon)).value_or(v1::EntryKey::ROLE_INPUT));
}

int64_t EntryChecksum(absl::string_view name, int64_t revision, absl::string_view header,
                      int64_t origin, int64_t point_pieces) {
  return Checksum({Checksum({}, name), revision, origin, point_pieces}, header);
}

absl::StatusOr<EntryRow> EntryRow::From(const Row& row) {
  EntryRow entry{.name = row[0].bytes,
                 .id = row[1].integer,
                 .revision = row[2].integer,
                 .bytes = row[4].integer,
                 .origin = row[5].integer,
                 .point_pieces = row[6].integer,
                 .point_bytes = row[7].integer};
  const int64_t checksum =
      EntryChecksum(entry.name, entry.revision, row[3].bytes, entry.origin, entry.point_pieces);
  if (checksum != row[8].integer || !entry.header.ParseFromString(row[3].bytes))
    return Within(entry.label(), Damaged());
  return entry;
}

absl::Status EntryRow::Save(Transaction& sql) const {
  const std::string described = header.SerializeAsString();
  return sql.Defer(
      "UPDATE entries SET revision = $1, header = $2, origin = $3, point_pieces = $4, "
      "point_bytes = $5, checksum = $6 WHERE id = $7",
      {revision, Blob{described}, origin, point_pieces, point_bytes,
       EntryChecksum(name, revision, described, origin, point_pieces), id});
}

absl::StatusOr<std::vector<Row>> ReadEntryRows(Transaction& sql, absl::Span<const Parameter> ids,
                                               bool lock) {
  const std::string select =
      absl::StrCat("SELECT ", EntryRow::kColumns, " FROM entries e WHERE id IN () ORDER BY id",
                   lock ? sql.dialect().for_update : "");
  return QueryEach(sql, select, {}, ids);
}

absl::StatusOr<std::map<int64_t, std::vector<Row>>> ReadPieces(Transaction& sql,
                                                               absl::Span<const Parameter> ids) {
  ASSIGN_OR_RETURN(std::vector<Row> rows,
                   QueryEach(sql,
                             "SELECT kind, number, checksum, data, entry FROM pieces "
                             "WHERE entry IN () AND kind IN ($1, $2)",
                             {static_cast<int64_t>(PieceKind::kArrays),
                              static_cast<int64_t>(PieceKind::kPoints)},
                             ids));
  std::map<int64_t, std::vector<Row>> pieces;
  for (Row& row : rows) {
    const int64_t entry = row[4].integer;
    pieces[entry].push_back(std::move(row));
  }
  return pieces;
}

absl::StatusOr<Statistics> EntryRow::Load(Transaction& sql) const {
  ASSIGN_OR_RETURN(auto pieces, ReadPieces(sql, {id}));
  return Load(pieces[id]);
}

absl::StatusOr<Statistics> EntryRow::Load(const std::vector<Row>& pieces) const {
  const auto kind_of = [](const Row& piece) { return static_cast<PieceKind>(piece[0].integer); };
  const auto arrays = std::ranges::find(pieces, PieceKind::kArrays, kind_of);
  if (arrays == pieces.end() || std::ssize(pieces) != 1 + point_pieces) return Damaged();
  for (const Row& piece : pieces)
    RETURN_IF_ERROR(
        CheckPiece({id, kind_of(piece), piece[1].integer}, piece[2].integer, piece[3].bytes));
  v1::StatisticsHeader without_gram = header;
  without_gram.set_gram(false);
  ASSIGN_OR_RETURN(Statistics statistics,
                   wire::ReadStatistics(without_gram, wire::AsBytes((*arrays)[3].bytes)));
  for (const Row& piece : pieces) {
    if (kind_of(piece) == PieceKind::kPoints) wire::Widen(piece[3].bytes, statistics);
  }
  return statistics;
}

std::string EntryRow::label() const { return wire::KeyLabel(KeyOf(name)); }

}  // namespace quantd::server
