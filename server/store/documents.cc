// The store's units and reports: messages kept whole, under a name.
#include "absl/strings/str_cat.h"
#include "server/store/tables.h"

namespace quantd::server {
namespace {

absl::Status PutDocument(SessionScope& scope, const char* table, const std::string& name,
                         const google::protobuf::MessageLite& message) {
  return scope.sql.Execute(absl::StrCat("INSERT INTO ", table,
                                        " (session, name, message) VALUES ($1, $2, $3) "
                                        "ON CONFLICT (session, name) DO UPDATE SET message = $3"),
                           {scope.id, name, Blob{message.SerializeAsString()}});
}

template <class Message>
absl::StatusOr<Page<Message>> ListDocuments(Database& database, const SessionKey& key,
                                            const char* table, const PageRequest& page) {
  return FromSession<Page<Message>>(
      database, key, Access::kRead, [&](SessionScope& scope) -> absl::StatusOr<Page<Message>> {
        const auto select = [&](const char* columns, int64_t count) {
          return scope.sql.Query(
              absl::StrCat("SELECT ", columns, " FROM ", table,
                           " WHERE session = $1 AND name > $2 ORDER BY name LIMIT $3"),
              {scope.id, page.after, count});
        };
        // A page of the largest would not fit in memory, so their sizes come first.
        ASSIGN_OR_RETURN(const auto sizes, select("CAST(length(message) AS BIGINT)", page.size));
        PageRequest fitting{page.after, 0};
        for (size_t bytes = 0; fitting.size < std::ssize(sizes) && bytes <= wire::kPageBytes;)
          bytes += sizes[fitting.size++][0].integer;
        return MakePage<Message>(select("name, message", fitting.size + 1), fitting,
                                 [](const Row& row) { return ParseStored<Message>(row[1]); });
      });
}

}  // namespace

absl::Status Store::SetUnits(const SessionKey& key, const std::vector<v1::Unit>& units,
                             bool append) {
  return InSession(*database_, key, Access::kWrite, [&](SessionScope& scope) {
    RETURN_IF_ERROR(scope.Lock("units"));
    if (!append) {
      RETURN_IF_ERROR(scope.sql.Execute("DELETE FROM units WHERE session = $1", {scope.id}));
    }
    for (const v1::Unit& unit : units) {
      RETURN_IF_ERROR(PutDocument(scope, "units", unit.consumers(0).layer(), unit));
    }
    return scope.CheckRows("units", "units", std::ssize(units), wire::kMaxLayers);
  });
}

absl::StatusOr<Page<v1::Unit>> Store::ListUnits(const SessionKey& key, const PageRequest& page) {
  return ListDocuments<v1::Unit>(*database_, key, "units", page);
}

absl::Status Store::PutReports(const SessionKey& key, const std::vector<v1::LayerReport>& reports) {
  return InSession(*database_, key, Access::kWrite, [&](SessionScope& scope) {
    for (const v1::LayerReport& report : reports) {
      RETURN_IF_ERROR(PutDocument(scope, "reports", report.name(), report));
    }
    return scope.CheckRows("reports", "quantized layers", std::ssize(reports), wire::kMaxLayers);
  });
}

absl::StatusOr<Page<v1::LayerReport>> Store::ListReports(const SessionKey& key,
                                                         const PageRequest& page) {
  return ListDocuments<v1::LayerReport>(*database_, key, "reports", page);
}

}  // namespace quantd::server
