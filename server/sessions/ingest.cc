#include "server/sessions/ingest.h"

#include <algorithm>

#include "kernels/base/status.h"
#include "kernels/base/text.h"
#include "kernels/statistics/observer.h"
#include "proto/bounds.h"
#include "proto/statistics.h"
#include "proto/wire.h"
#include "server/sessions/sessions.h"

namespace quantd::server {
namespace {

// What a page of bounds takes: in the store's hands, in the reply, and on its way.
constexpr int64_t kBoundsPageBytes = int64_t{3} * wire::kMaxMessageBytes;
// How long uncommitted batches may keep other calls from their memory.
constexpr absl::Duration kHurriedCommit = absl::Milliseconds(250);
constexpr absl::Duration kLongestTurn = absl::Seconds(5);
constexpr absl::Duration kLongestLease = absl::Hours(24);
// Small enough that sums over all of a session's writers cannot overflow.
constexpr int64_t kMaxBatchNumber = int64_t{1} << 40;
constexpr size_t kMaxRejectionBytes = 1000;
constexpr int64_t kGramPieceBytes = int64_t{16} << 20;  // With the database's copies.
// What a layer or a rejection takes besides its arrays.
constexpr int64_t kRecordBytes = 2 * wire::kMaxNameBytes;

// What the store holds while it merges an entry. A Gram matrix goes there in small pieces.
int64_t CommitBytes(const StatisticsSpec& spec) {
  return spec.gram ? std::min(3 * spec.bytes(), kGramPieceBytes) : 3 * spec.bytes();
}

// Of the bytes that its ranges would have taken whole.
double ShareSent(const Delta& delta) {
  int64_t whole = 1;
  for (const auto& [name, part] : delta.parts) whole += part.statistics.spec.width;
  int64_t sent = whole;
  for (const Delta::Widening& each : delta.widenings) {
    whole += each.entry.spec.width;
    sent += std::ssize(each.points) / wire::kRangeBytes;
  }
  return static_cast<double>(sent) / static_cast<double>(whole);
}

}  // namespace

struct Ingest::Part {
  static absl::StatusOr<Part> Check(const v1::Batch& batch, const v1::Batch::Part& given);
  absl::Status CheckContent();

  const v1::Batch::Part* given = nullptr;
  Registration entry;
  std::optional<kernels::Observer> observer;  // For raw parts.
  int64_t data_bytes = 0;
  int64_t held_bytes = 0;  // Once it has been read.
  int64_t number = 0;
  int64_t batches = 0;

  std::optional<Statistics> statistics;        // Unset if it has no rows.
  std::optional<v1::StatisticsHeader> counts;  // As in Delta::Part.
  std::optional<std::string> points;           // In their place.
  absl::Status rejected;
};

absl::StatusOr<Ingest::Part> Ingest::Part::Check(const v1::Batch& batch,
                                                 const v1::Batch::Part& given) {
  Part part{.given = &given,
            .number = given.number() != 0 ? given.number() : batch.first(),
            .batches = given.batches() != 0 ? given.batches() : 1};
  ASSIGN_OR_RETURN(part.entry.key, wire::CheckedKey(given.key()));
  if (const absl::Status status = part.CheckContent(); !status.ok())
    return Within(wire::KeyLabel(part.entry.key), status);
  if (given.has_reduced()) RETURN_IF_ERROR(wire::CheckRole(part.entry.key, part.entry.spec));
  return part;
}

absl::Status Ingest::Part::CheckContent() {
  for (const std::string& alias : given->aliases()) {
    RETURN_IF_ERROR(wire::CheckName("alias", alias));
    entry.aliases.push_back(alias);
  }
  if (given->has_raw()) {
    const DType dtype = wire::FromProto(given->raw().dtype());
    const Shape shape = wire::ToShape(given->raw().shape());
    ASSIGN_OR_RETURN(observer,
                     kernels::Observer::Create(dtype, shape, wire::OptionsOf(given->raw()),
                                               entry.key.role() == v1::EntryKey::ROLE_GRAM));
    ASSIGN_OR_RETURN(data_bytes, ByteSize(dtype, shape));
    entry.spec = observer->spec();
  } else if (given->has_reduced()) {
    ASSIGN_OR_RETURN(entry.spec, wire::SpecOf(given->reduced()));
    data_bytes = wire::StatisticsDataSize(entry.spec);
  } else {
    return Invalid("the part has no content; set `raw` or `reduced`");
  }
  held_bytes = entry.spec.bytes();
  if (!given->has_points()) return absl::OkStatus();
  const int64_t count = given->points().count();
  if (given->has_raw() || !wire::CanHaveBounds(entry.spec) || count < 0 ||
      count > 2 * entry.spec.width || given->reduced().row_counts().empty()) {
    return Invalid("these statistics cannot be sent as %d points; send them whole", count);
  }
  held_bytes = data_bytes = count * wire::kPointBytes;
  return absl::OkStatus();
}

absl::StatusOr<std::unique_ptr<Ingest>> Ingest::Open(Resources& resources, const Caller& caller,
                                                     const v1::ObserveRequest::Open& open) {
  ASSIGN_OR_RETURN(SessionKey key, CheckedSession(caller, open.session()));
  RETURN_IF_ERROR(wire::CheckName("writer", open.writer()));
  for (const auto& [what, name] : {std::pair{"instance", &open.instance()},
                                   {"host", &open.host()},
                                   {"rank", &open.rank()},
                                   {"launch", &open.launch()}}) {
    if (!name->empty()) RETURN_IF_ERROR(wire::CheckName(what, *name));
  }
  const Lease lease{open.host(), open.rank(), wire::FromProto(open.lease()), open.launch()};
  if (lease.duration < absl::ZeroDuration() || lease.duration > kLongestLease) {
    return Invalid("the lease is %s; give up to %s, or none", absl::FormatDuration(lease.duration),
                   absl::FormatDuration(kLongestLease));
  }
  ASSIGN_OR_RETURN(const v1::Session session, resources.store.GetSession(key));
  key.incarnation = session.incarnation();
  ASSIGN_OR_RETURN(
      v1::WriterStatus status,
      resources.store.OpenWriter(key, open.writer(), open.instance(), open.resume(), lease));
  return std::unique_ptr<Ingest>(
      new Ingest(resources, caller, std::move(key), session.options().ragged(), std::move(status)));
}

Ingest::Ingest(Resources& resources, const Caller& caller, SessionKey session, bool ragged,
               v1::WriterStatus status)
    : resources_(resources),
      caller_(caller),
      session_(std::move(session)),
      ragged_(ragged),
      status_(std::move(status)),
      delta_{.last = status_.committed()} {}

absl::Status Ingest::SendBounds(const v1::ObserveRequest::AskBounds& request,
                                absl::FunctionRef<absl::Status(const SharedBytes&)> send) {
  RETURN_IF_ERROR(wire::CheckCount("keys", request.keys_size()));
  std::vector<v1::EntryKey> keys;
  keys.reserve(request.keys_size());
  for (const v1::EntryKey& key : request.keys()) {
    ASSIGN_OR_RETURN(keys.emplace_back(), wire::CheckedKey(key));
  }
  RETURN_IF_ERROR(Commit(/*finish=*/false));  // So that it waits with nothing.
  if (turns_ == nullptr) turns_ = resources_.bounds_desk.TurnsOf(session_);
  ASSIGN_OR_RETURN(turn_, turns_->Take(caller_));
  ASSIGN_OR_RETURN(const auto room,
                   Reserve(std::min(kBoundsPageBytes, resources_.memory.capacity())));
  for (std::span<const v1::EntryKey> rest = keys; !rest.empty();) {
    const auto page = rest.first(std::min<size_t>(rest.size(), wire::kBoundsPerMessage));
    rest = rest.subspan(page.size());
    ASSIGN_OR_RETURN(
        const BoundsDesk::Page response,
        resources_.bounds_desk.Read(resources_.store, session_, page, turns_->outdated_until()));
    if (response.has_bounds) turns_->Lighten(turn_);
    RETURN_IF_ERROR(send(response.message));
  }
  holds_since_ = absl::Now();
  return absl::OkStatus();
}

absl::Status Ingest::Add(const v1::Batch& batch, const NextData& next) {
  RETURN_IF_ERROR(CheckNumbers(batch));
  std::vector<Part> parts;
  parts.reserve(batch.parts_size());
  for (const v1::Batch::Part& given : batch.parts()) {
    ASSIGN_OR_RETURN(parts.emplace_back(), Part::Check(batch, given));
  }
  RETURN_IF_ERROR(CheckQuota(parts));
  ASSIGN_OR_RETURN(Budget::Reservation room, MakeRoom(batch, parts));
  RETURN_IF_ERROR(Reduce(parts, next));
  RETURN_IF_ERROR(Register(parts));
  room.ShrinkTo(Merge(batch, parts));
  delta_memory_.Absorb(std::move(room));
  holds_since_ = std::min(holds_since_, absl::Now());
  return absl::OkStatus();
}

// The store checks the total. This keeps what could never be stored from taking memory first.
absl::Status Ingest::CheckQuota(const std::vector<Part>& parts) const {
  const std::optional<int64_t>& quota = session_.tenant.max_statistics_bytes;
  for (const Part& part : parts) {
    const int64_t bytes = wire::StatisticsDataSize(part.entry.spec);
    if (!quota || bytes <= *quota) continue;
    return Within(wire::KeyLabel(part.entry.key),
                  OverQuota(session_.tenant, "bytes of statistics", bytes, *quota));
  }
  return absl::OkStatus();
}

absl::Status Ingest::CheckNumbers(const v1::Batch& batch) const {
  const std::string writer = Quote(status_.name());
  if (status_.state() == v1::WriterStatus::STATE_FINISHED) {
    return Unready("writer %s finished after batch %d; send more under another name", writer,
                   status_.committed());
  }
  if (batch.first() != delta_.last + 1 || batch.last() < batch.first() ||
      batch.last() > kMaxBatchNumber) {
    return Invalid("writer %s sent batches %d to %d; the next must start at %d, and end by 2^40",
                   writer, batch.first(), batch.last(), delta_.last + 1);
  }
  int64_t aliases = 0;
  for (const v1::Batch::Part& part : batch.parts()) aliases += part.aliases_size();
  RETURN_IF_ERROR(wire::CheckCount("parts", batch.parts_size()));
  RETURN_IF_ERROR(wire::CheckCount("aliases", aliases));
  RETURN_IF_ERROR(wire::CheckCount("rejections", batch.rejections_size()));
  int64_t unclaimed = batch.last() - batch.first() + 1;
  const auto check = [&](int64_t number, int64_t batches) {
    if (number >= batch.first() && number <= batch.last() && batches >= 1 && batches <= unclaimed) {
      unclaimed -= batches;
      return absl::OkStatus();
    }
    return Invalid(
        "writer %s listed more batches than numbers %d to %d cover; give each tensor a number of "
        "its own",
        writer, batch.first(), batch.last());
  };
  for (const v1::Rejection& rejection : batch.rejections()) {
    RETURN_IF_ERROR(check(rejection.number(), rejection.batches()));
  }
  for (const v1::Batch::Part& part : batch.parts()) {
    RETURN_IF_ERROR(check(part.number() != 0 ? part.number() : batch.first(),
                          part.batches() != 0 ? part.batches() : 1));
  }
  return absl::OkStatus();
}

absl::StatusOr<Budget::Reservation> Ingest::MakeRoom(const v1::Batch& batch,
                                                     const std::vector<Part>& parts) {
  // Every part is held until the last has arrived, and again in the delta. The
  // one at hand is also on the device, and in the store's hands at a commit.
  int64_t held =
      batch.rejections_size() * kRecordBytes + 3 * static_cast<int64_t>(batch.ByteSizeLong());
  int64_t working = 0;
  const Part* largest = nullptr;
  for (const Part& part : parts) {
    held += 2 * part.held_bytes + kRecordBytes;
    const int64_t slab = part.observer ? part.observer->slab_bytes() : 0;
    const int64_t need = CommitBytes(part.entry.spec) + (part.entry.spec.gram ? 4 : 1) * slab;
    if (need > working) largest = &part;
    working = std::max(working, need);
  }
  return Within(largest != nullptr ? wire::KeyLabel(largest->entry.key) : "the batch",
                Reserve(wire::kStreamOverheadBytes + held + working));
}

// Calls that each waited while they held memory could all wait for ever.
absl::StatusOr<Budget::Reservation> Ingest::Reserve(int64_t bytes) {
  Budget& memory = resources_.memory;
  if (delta_memory_.amount() > 0) {
    if (delta_memory_.amount() + bytes <= memory.capacity()) {
      auto room = memory.Reserve(bytes, caller_.Finishing(), holds_since_ + kHurriedCommit);
      if (room.ok()) return room;
    }
    RETURN_IF_ERROR(Commit(/*finish=*/false));
  }
  return memory.Reserve(bytes, caller_, absl::Now() + longest_wait_);
}

absl::Status Ingest::Reduce(std::vector<Part>& parts, const NextData& next) {
  if (parts.empty()) return absl::OkStatus();
  int64_t expected = 0;
  for (const Part& part : parts) {
    if (__builtin_add_overflow(expected, part.data_bytes, &expected)) {
      return Invalid("the batch declares more than 2^63 bytes; correct its shapes");
    }
  }
  int64_t received = 0;
  const Part* current = parts.data();
  wire::ChunkReader reader([&]() -> absl::StatusOr<Bytes> {
    const absl::StatusOr<Data> data = next();
    if (!absl::IsOutOfRange(data.status())) RETURN_IF_ERROR(data.status());
    if (data.ok()) received += data->message_bytes;
    if (data.ok() && received <= expected) return data->run;
    return Invalid(
        "%s: the batch declares %d bytes, but %d were sent; correct its type, shape or data",
        wire::KeyLabel(current->entry.key), expected, received);
  });
  for (Part& part : parts) {
    current = &part;
    if (part.given->has_points()) {
      std::string& points = part.points.emplace(part.data_bytes, '\0');
      RETURN_IF_ERROR(reader.Fill(wire::AsMutableBytes(points)));
      if (const absl::Status sound = wire::CheckPoints(points, part.entry.spec.width); !sound.ok())
        return Within(wire::KeyLabel(part.entry.key), sound);
    } else if (!part.observer) {
      ASSIGN_OR_RETURN(part.statistics, wire::ReadStatistics(part.given->reduced(), reader));
    } else if (!part.observer->empty()) {
      ASSIGN_OR_RETURN(const auto stream,
                       resources_.NewStream(part.observer->BackendFor(resources_.backend),
                                            part.observer->device_bytes(), caller_));
      ASSIGN_OR_RETURN(part.statistics, part.observer->Run(*stream, [&](int64_t size) {
        return reader.Next(size, stream->Staging(size));
      }));
    }
    if (!part.statistics) continue;
    part.rejected = part.statistics->Validate();
    const bool has_no_rows = !part.observer && part.given->reduced().row_counts().empty();
    if (!part.rejected.ok() || has_no_rows) part.statistics.reset();
    if (part.statistics && part.given->reduced().row_counts_size() == 1 &&
        wire::CanHaveBounds(part.entry.spec)) {
      part.counts = part.given->reduced();
      part.counts->DiscardUnknownFields();
      part.statistics->rows = std::vector<int64_t>();
    }
  }
  return absl::OkStatus();
}

absl::Status Ingest::Register(std::vector<Part>& parts) {
  std::vector<Registration> entries;
  std::vector<Part*> owners;
  for (Part& part : parts) {
    if (!part.statistics) continue;
    const Registration& entry = part.entry;
    const auto known = delta_.parts.find({entry.key.role(), entry.key.layer()});
    if (known != delta_.parts.end()) {
      part.rejected = known->second.statistics.spec.Accepts(entry.spec, ragged_);
      if (!part.rejected.ok() || known->second.aliases == entry.aliases) continue;
    }
    entries.push_back(entry);
    owners.push_back(&part);
  }
  if (entries.empty()) return absl::OkStatus();
  ASSIGN_OR_RETURN(const auto verdicts, resources_.store.Register(session_, entries));
  for (size_t i = 0; i < owners.size(); ++i) owners[i]->rejected = verdicts[i];
  return absl::OkStatus();
}

int64_t Ingest::Merge(const v1::Batch& batch, std::vector<Part>& parts) {
  int64_t added = 0;
  for (const Part& part : parts) {
    const int64_t copies = CommitBytes(part.entry.spec);
    added += std::max<int64_t>(0, copies - commit_bytes_);
    commit_bytes_ = std::max(commit_bytes_, copies);
  }
  const auto reject = [&](v1::Rejection rejection) {
    rejection.DiscardUnknownFields();
    rejection.set_layer(Abridge(rejection.layer(), wire::kMaxNameBytes));
    rejection.set_message(Printable(Abridge(rejection.message(), kMaxRejectionBytes)));
    delta_.rejections.push_back(std::move(rejection));
    added += kRecordBytes;
  };
  for (const v1::Rejection& rejection : batch.rejections()) reject(rejection);
  for (Part& part : parts) {
    const Registration& entry = part.entry;
    if (!part.rejected.ok()) {
      reject(wire::MakeRejection(entry.key, part.number, part.batches, part.rejected));
      continue;
    }
    if (part.points) {
      added +=
          part.held_bytes + kRecordBytes + 3 * static_cast<int64_t>(part.given->ByteSizeLong());
      delta_.widenings.push_back({std::move(part.entry), part.given->reduced(),
                                  part.given->points().revision(), *std::move(part.points)});
      continue;
    }
    if (!part.statistics) continue;
    const auto [place, is_new] = delta_.parts.try_emplace({entry.key.role(), entry.key.layer()});
    Delta::Part& kept = place->second;
    kept.aliases = entry.aliases;
    holds_gram_ |= entry.spec.gram;
    if (is_new) {
      kept.key = entry.key;
      kept.statistics = *std::move(part.statistics);
      kept.counts = std::move(part.counts);
      added += kRecordBytes + entry.spec.bytes();
    } else {
      if (part.counts) wire::SetRows(*part.counts, *part.statistics);
      if (kept.counts) wire::SetRows(*kept.counts, kept.statistics);
      kept.counts.reset();
      added -= kept.statistics.spec.bytes();
      kept.statistics.Merge(*part.statistics);
      added += kept.statistics.spec.bytes();
    }
  }
  delta_.last = batch.last();
  return added;
}

absl::Status Ingest::Commit(bool finish) {
  if (delta_.last != status_.committed() || finish) {
    delta_.finish = finish;
    const absl::Time started = absl::Now();
    const Company company = turn_.place.amount() > 0 ? turns_->company() : Company();
    turn_.on_its_way = {};
    ASSIGN_OR_RETURN(status_, resources_.store.Commit(session_, status_, delta_, company));
    resources_.metrics.CountCommit(absl::Now() - started);
    if (turn_.place.amount() > 0) turns_->Count(ShareSent(delta_));
    if (finish) resources_.writer_watch.Notify(session_);
  }
  delta_ = {.last = status_.committed()};
  delta_memory_ = {};
  turn_ = {};
  holds_since_ = absl::InfiniteFuture();
  holds_gram_ = false;
  commit_bytes_ = 0;
  return absl::OkStatus();
}

absl::Time Ingest::CommitDue() const {
  const absl::Duration interval = resources_.commit_interval;
  if (turn_.place.amount() > 0) return holds_since_ + std::min(interval, kLongestTurn);
  if (caller_.keeps_others_waiting()) return holds_since_ + std::min(interval, kHurriedCommit);
  return holds_gram_ ? absl::InfiniteFuture() : holds_since_ + interval;
}

void Ingest::Discard() {
  std::vector<v1::EntryKey> keys;
  keys.reserve(delta_.parts.size());
  for (const auto& [name, part] : delta_.parts) keys.push_back(part.key);
  if (!keys.empty()) resources_.store.Unregister(session_, keys).IgnoreError();
  delta_ = {.last = status_.committed()};
}

}  // namespace quantd::server
