#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "quantd/statistics.h"
#include "quantd/v1/observe.pb.h"
#include "quantd/v1/report.pb.h"
#include "quantd/v1/session.pb.h"
#include "quantd/v1/unit.pb.h"
#include "server/store/database.h"
#include "server/store/writer_queue.h"
#include "server/tenant.h"

namespace quantd::server {

struct SessionKey {
  Tenant tenant;
  std::string name;
  std::string incarnation;  // Empty for whichever session has the name.

  // Equal only for equal keys.
  std::string text() const { return tenant.name + '\0' + incarnation + '\0' + name; }
};

// The first `size` items whose tokens sort after `after`.
struct PageRequest {
  std::string after;
  int64_t size = 1000;
};

template <class T>
struct Page {
  std::vector<T> items;
  std::string next;  // Empty on the last page.
};

struct Registration {
  v1::EntryKey key;
  std::vector<std::string> aliases;
  StatisticsSpec spec;
};

// What a writer's stream has gathered since it last committed.
struct Delta {
  struct Part {
    v1::EntryKey key;
    std::vector<std::string> aliases;
    Statistics statistics;
    // If set, it stands for the statistics' `rows`, which would be half of plain ranges' bytes.
    std::optional<v1::StatisticsHeader> counts = {};
  };

  // A part of which only the points beyond the entry's bounds were sent.
  struct Widening {
    Registration entry;
    v1::StatisticsHeader header;  // For its rows.
    int64_t revision = 0;         // Of those bounds.
    std::string points;
  };

  int64_t last = 0;                                   // The number of the last batch in it.
  std::map<std::pair<int, std::string>, Part> parts;  // By role and layer.
  std::vector<Widening> widenings;
  std::vector<v1::Rejection> rejections;
  bool finish = false;
};

// As `ObserveRequest.Open` gives it.
struct Lease {
  std::string host;
  std::string rank;
  absl::Duration duration;  // Zero for one that never runs out.
  std::string launch;
};

struct WriterCensus {
  static constexpr size_t kMaxNames = 10;
  struct Group {
    int64_t count = 0;
    std::vector<v1::WriterStatus> first;  // Up to kMaxNames.
  };

  bool is_complete() const { return open.count == 0 && writers >= expected; }

  int64_t expected = 0;
  int64_t writers = 0;  // That count towards that: neither lost nor replaced.
  int64_t finished = 0;
  int64_t repeated = 0;  // Of those, the ones that were replaced.
  Group open;
  Group abandoned;
  Group lost;  // Open, but not waited for, since their leases have run out.
  int64_t rejected_batches = 0;
  std::vector<v1::Rejection> rejections;  // The first of each writer that has any.
};

absl::Status OverQuota(const Tenant& tenant, const char* what, int64_t total, int64_t quota);
absl::Status NoSuchEntry(const SessionKey& key, const v1::EntryKey& entry);

// The durable state of all sessions. Each method is one transaction, so any
// number of threads and processes may share a database. Names and keys must
// have been checked. Methods that take a SessionKey renew the session's TTL,
// and give NotFound if it is gone. What would exceed a quota is ResourceExhausted.
//
// Writers lock in this order: the session, shared unless they delete from it; writers
// by name; the session's names; entries by id; the session's tallies; the tenant's.
class Store {
 public:
  // Creates or migrates the schema. FailedPrecondition if it is newer than ours.
  static absl::StatusOr<std::unique_ptr<Store>> Open(std::unique_ptr<Database> database);

  const char* Kind() const { return database_->Kind(); }
  std::string Warning() const { return database_->Warning(); }
  // Not OK unless a write can be committed now. For one thread at a time.
  absl::Status Check();

  struct Created {
    v1::Session session;
    bool is_new = false;
  };
  // Returns the existing session unless options that are set differ from its own.
  absl::StatusOr<Created> CreateSession(const Tenant& tenant, const std::string& name,
                                        const v1::SessionOptions& options);
  absl::StatusOr<v1::Session> GetSession(const SessionKey& key);
  absl::StatusOr<Page<v1::Session>> ListSessions(const std::string& tenant,
                                                 const PageRequest& page);
  absl::Status DeleteSession(const SessionKey& key);
  // Frees the space of expired sessions, and returns how many there were.
  absl::StatusOr<int64_t> DeleteExpiredSessions();

  // Raises the writer's epoch. Aborted if `resume` and another instance has opened it.
  absl::StatusOr<v1::WriterStatus> OpenWriter(const SessionKey& key, const std::string& name,
                                              const std::string& instance, bool resume,
                                              const Lease& lease = {});
  absl::Status RenewWriter(const SessionKey& key, const std::string& name,
                           const std::string& instance);
  // Merges `delta` and advances the writer, or does neither. `known` is the
  // status that the stream last had: Aborted if its epoch or number has moved.
  absl::StatusOr<v1::WriterStatus> Commit(const SessionKey& key, const v1::WriterStatus& known,
                                          const Delta& delta, const Company& company = {});
  absl::StatusOr<v1::WriterStatus> AbandonWriter(const SessionKey& key, const std::string& writer);
  absl::StatusOr<Page<v1::WriterStatus>> ListWriters(const SessionKey& key,
                                                     const PageRequest& page);
  absl::StatusOr<WriterCensus> CountWriters(const SessionKey& key);

  // Fixes the shape, kinds and aliases of entries. For each, returns OK or why
  // it conflicts with what is there; those that conflict change nothing.
  absl::StatusOr<std::vector<absl::Status>> Register(const SessionKey& key,
                                                     const std::vector<Registration>& entries);
  // Removes those of the entries that have no rows.
  absl::Status Unregister(const SessionKey& key, const std::vector<v1::EntryKey>& entries);
  struct StoredEntry {
    v1::Entry entry;
    std::string data;  // As the protocol lays it out. Empty unless asked for.
  };
  // Finds the entry by its own name or an alias. One with no rows yet is not found.
  // Its aliases come only with its data.
  absl::StatusOr<std::optional<StoredEntry>> ReadEntry(const SessionKey& key,
                                                       const v1::EntryKey& entry, bool with_data);
  // One for each of up to wire::kBoundsPerMessage entries.
  absl::StatusOr<std::vector<v1::Bounds>> ReadBounds(const SessionKey& key,
                                                     std::span<const v1::EntryKey> entries);
  absl::StatusOr<Page<v1::Entry>> ListEntries(const SessionKey& key, const PageRequest& page);
  absl::Status DeleteEntries(const SessionKey& key, const std::vector<v1::EntryKey>& entries);

  absl::Status SetUnits(const SessionKey& key, const std::vector<v1::Unit>& units, bool append);
  absl::StatusOr<Page<v1::Unit>> ListUnits(const SessionKey& key, const PageRequest& page);
  absl::Status PutReports(const SessionKey& key, const std::vector<v1::LayerReport>& reports);
  absl::StatusOr<Page<v1::LayerReport>> ListReports(const SessionKey& key, const PageRequest& page);

 private:
  explicit Store(std::unique_ptr<Database> database) : database_(std::move(database)) {}

  WriterChange::Result Change(WriterQueue& queue, const SessionKey& key, WriterChange own);

  std::unique_ptr<Database> database_;
  WriterQueue commits_;
  WriterQueue leases_;  // For opening and renewing, which must not wait behind large commits.
};

}  // namespace quantd::server
