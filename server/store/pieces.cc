#include "server/store/pieces.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

#include <algorithm>
#include <cstring>

#include "kernels/base/status.h"
#include "proto/wire.h"

namespace quantd::server {
namespace {

// Part of the schema: stored pieces are numbered by it.
constexpr int64_t kGramPieceValues = int64_t{1} << 19;

int64_t ChecksumOf(const PieceKey& key, absl::string_view data) {
  return Checksum({key.entry, static_cast<int64_t>(key.kind), key.number}, data);
}

absl::StatusOr<std::string> ReadGramPiece(Transaction& sql, int64_t entry, int64_t first,
                                          int64_t size) {
  ASSIGN_OR_RETURN(std::string piece,
                   ReadPiece(sql, {entry, PieceKind::kGram, first / kGramPieceValues}));
  if (std::ssize(piece) != 8 * std::min(kGramPieceValues, size - first)) return Damaged();
  return piece;
}

}  // namespace

int64_t Checksum(std::initializer_list<int64_t> context, absl::string_view bytes) {
  const uint64_t seed = XXH3_64bits(context.begin(), context.size() * sizeof(int64_t));
  return static_cast<int64_t>(XXH3_64bits_withSeed(bytes.data(), bytes.size(), seed));
}

absl::Status Damaged() {
  return absl::DataLossError(
      "its stored statistics are damaged, and fail their checksum; delete them and observe it "
      "again, or restore the store");
}

absl::Status WritePiece(Transaction& sql, const PieceKey& key, absl::string_view data) {
  return sql.Defer(
      "INSERT INTO pieces (entry, kind, number, checksum, data) VALUES ($1, $2, $3, $4, $5) "
      "ON CONFLICT (entry, kind, number) DO UPDATE SET checksum = $4, data = $5",
      {key.entry, static_cast<int64_t>(key.kind), key.number, ChecksumOf(key, data), Blob{data}});
}

absl::StatusOr<std::string> ReadPiece(Transaction& sql, const PieceKey& key) {
  ASSIGN_OR_RETURN(
      auto rows,
      sql.Query("SELECT checksum, data FROM pieces WHERE entry = $1 AND kind = $2 AND number = $3",
                {key.entry, static_cast<int64_t>(key.kind), key.number}));
  if (rows.empty()) return Damaged();
  RETURN_IF_ERROR(CheckPiece(key, rows[0][0].integer, rows[0][1].bytes));
  return std::move(rows[0][1].bytes);
}

absl::Status CheckPiece(const PieceKey& key, int64_t checksum, absl::string_view data) {
  return checksum == ChecksumOf(key, data) ? absl::OkStatus() : Damaged();
}

absl::Status AddToGramPieces(Transaction& sql, int64_t entry, bool is_new,
                             const std::vector<const Statistics*>& additions) {
  const int64_t size = std::ssize(additions[0]->gram);
  std::vector<double> piece;
  for (int64_t first = 0; first < size; first += kGramPieceValues) {
    piece.assign(std::min(kGramPieceValues, size - first), 0);
    if (!is_new) {
      ASSIGN_OR_RETURN(const std::string stored, ReadGramPiece(sql, entry, first, size));
      std::memcpy(piece.data(), stored.data(), stored.size());
    }
    for (const Statistics* addition : additions) {
      std::transform(piece.begin(), piece.end(), addition->gram.begin() + first, piece.begin(),
                     std::plus());
    }
    RETURN_IF_ERROR(WritePiece(sql, {entry, PieceKind::kGram, first / kGramPieceValues},
                               wire::AsText(std::as_bytes(std::span(piece)))));
  }
  return absl::OkStatus();
}

absl::Status AppendGramPieces(Transaction& sql, int64_t entry, int64_t size, std::string& data) {
  data.reserve(data.size() + 8 * size);
  for (int64_t first = 0; first < size; first += kGramPieceValues) {
    ASSIGN_OR_RETURN(const std::string piece, ReadGramPiece(sql, entry, first, size));
    data += piece;
  }
  return absl::OkStatus();
}

}  // namespace quantd::server
