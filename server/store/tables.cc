#include "server/store/tables.h"

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"

namespace quantd::server {

absl::StatusOr<std::vector<Row>> QueryEach(Transaction& sql, absl::string_view query,
                                           absl::Span<const Parameter> fixed,
                                           absl::Span<const Parameter> values) {
  std::string places;
  for (size_t i = 1; i <= kQueriedAtOnce; ++i)
    absl::StrAppend(&places, i == 1 ? "IN ($" : ", $", fixed.size() + i);
  const std::string statement = absl::StrReplaceAll(query, {{"IN ()", places + ")"}});
  std::vector<Row> all;
  for (size_t first = 0; first < values.size(); first += kQueriedAtOnce) {
    std::vector<Parameter> parameters(fixed.begin(), fixed.end());
    // The last value fills the places that are left.
    for (size_t i = first; i < first + kQueriedAtOnce; ++i)
      parameters.push_back(values[std::min(i, values.size() - 1)]);
    ASSIGN_OR_RETURN(std::vector<Row> rows, sql.Query(statement, parameters));
    std::ranges::move(rows, std::back_inserter(all));
  }
  return all;
}

}  // namespace quantd::server
