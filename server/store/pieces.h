// An entry's values are kept apart from its row, in pieces that each carry a checksum.
#pragma once

#include <string>
#include <vector>

#include "quantd/statistics.h"
#include "server/store/database.h"

namespace quantd::server {

// The numbers are part of the schema.
enum class PieceKind : uint8_t {
  kArrays = 0,  // All but the Gram matrix, as the protocol lays them out.
  kGram = 1,    // That outgrows a database's largest value, so it has many.
  kPoints = 2,  // Beyond the arrays' ranges: one, of any number, for each commit since those.
  kBounds = 3,  // Of the arrays' ranges.
};

struct PieceKey {
  int64_t entry;
  PieceKind kind;
  int64_t number = 0;
};

// XXH3 of `bytes`, which also depends on the `context`. Part of the schema.
int64_t Checksum(std::initializer_list<int64_t> context, absl::string_view bytes);
absl::Status Damaged();

absl::Status WritePiece(Transaction& sql, const PieceKey& key, absl::string_view data);
// DataLoss if it is missing or has changed.
absl::StatusOr<std::string> ReadPiece(Transaction& sql, const PieceKey& key);
absl::Status CheckPiece(const PieceKey& key, int64_t checksum, absl::string_view data);

// The Gram matrix of an entry, which is locked for adding. `size` counts values.
absl::Status AddToGramPieces(Transaction& sql, int64_t entry, bool is_new,
                             const std::vector<const Statistics*>& additions);
absl::Status AppendGramPieces(Transaction& sql, int64_t entry, int64_t size, std::string& data);

}  // namespace quantd::server
