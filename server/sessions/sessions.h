// Checks requests about sessions, and carries them out on the store.
#pragma once

#include <functional>

#include "quantd/v1/service.pb.h"
#include "server/resources.h"

namespace quantd::server {

absl::StatusOr<SessionKey> CheckedSession(const Caller& caller, const v1::SessionRef& session);

// One overload for each call, named by its request.
absl::Status Answer(Resources&, const Caller&, const v1::CreateSessionRequest&,
                    v1::CreateSessionResponse&);
absl::Status Answer(Resources&, const Caller&, const v1::GetSessionRequest&,
                    v1::GetSessionResponse&);
absl::Status Answer(Resources&, const Caller&, const v1::ListSessionsRequest&,
                    v1::ListSessionsResponse&);
absl::Status Answer(Resources&, const Caller&, const v1::DeleteSessionRequest&,
                    v1::DeleteSessionResponse&);
absl::Status Answer(Resources&, const Caller&, const v1::RenewWriterRequest&,
                    v1::RenewWriterResponse&);
absl::Status Answer(Resources&, const Caller&, const v1::ListWritersRequest&,
                    v1::ListWritersResponse&);
absl::Status Answer(Resources&, const Caller&, const v1::AbandonWriterRequest&,
                    v1::AbandonWriterResponse&);
absl::Status Answer(Resources&, const Caller&, const v1::ListEntriesRequest&,
                    v1::ListEntriesResponse&);
absl::Status Answer(Resources&, const Caller&, const v1::DeleteStatisticsRequest&,
                    v1::DeleteStatisticsResponse&);
absl::Status Answer(Resources&, const Caller&, const v1::SetUnitsRequest&, v1::SetUnitsResponse&);
absl::Status Answer(Resources&, const Caller&, const v1::ListUnitsRequest&, v1::ListUnitsResponse&);
absl::Status Answer(Resources&, const Caller&, const v1::PutReportsRequest&,
                    v1::PutReportsResponse&);
absl::Status Answer(Resources&, const Caller&, const v1::GetSummaryRequest&,
                    v1::GetSummaryResponse&);
absl::Status Answer(Resources&, const Caller&, const v1::GetServerInfoRequest&,
                    v1::GetServerInfoResponse&);

absl::Status SendStatistics(
    Resources& resources, const Caller& caller, const v1::GetStatisticsRequest& request,
    const std::function<absl::Status(const v1::GetStatisticsResponse&)>& send);

}  // namespace quantd::server
