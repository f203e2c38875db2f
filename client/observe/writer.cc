#include <algorithm>
#include <array>

#include "client/model/plan/waiting.h"
#include "client/observe/writer_impl.h"
#include "kernels/base/status.h"
#include "kernels/base/text.h"
#include "kernels/statistics/observer.h"
#include "proto/statistics.h"
#include "proto/wire.h"

namespace quantd {
namespace {

constexpr absl::Duration kCloseTimeout = absl::Seconds(5);
// Keep a message's list of layers within the server's limits on size and count.
constexpr int64_t kMaxHeaderBytes = wire::kMaxMessageBytes / 2;
constexpr int64_t kItemBytes = 160;

absl::StatusOr<v1::Batch::Part> StartPart(const std::string& layer, const BatchOptions& options,
                                          const Shape& block_shape) {
  RETURN_IF_ERROR(wire::CheckName("layer", layer));
  v1::Batch::Part part;
  *part.mutable_key() = wire::MakeKey(layer, options.role.value_or(wire::UsualRole(block_shape)));
  for (const std::string& alias : options.aliases) {
    RETURN_IF_ERROR(Within(LayerLabel(layer), wire::CheckName("alias", alias)));
    part.add_aliases(alias);
  }
  return part;
}

absl::StatusOr<Statistics> ReduceHere(kernels::Backend& backend, const kernels::Observer& observer,
                                      const TensorSource& batch, Bytes in_memory,
                                      const CallOptions& call) {
  ASSIGN_OR_RETURN(const auto stream, backend.NewStream(0));
  std::vector<std::byte> slab;
  int64_t end = 0;
  return observer.Run(*stream, [&](int64_t size) -> absl::StatusOr<Bytes> {
    RETURN_IF_ERROR(client::CheckCall(call));
    const int64_t offset = std::exchange(end, end + size);
    if (!in_memory.empty()) return in_memory.subspan(offset, size);
    slab.resize(size);
    RETURN_IF_ERROR(batch.read(offset, slab));
    return slab;
  });
}

}  // namespace

Writer::Impl::Impl(std::unique_ptr<client::Outbox> outbox, const WriterOptions& options,
                   int64_t message_bytes)
    : options_(options),
      message_bytes_(message_bytes),
      outbox_(std::move(outbox)),
      backend_(kernels::NewCpuBackend(options.threads)),
      already_committed_(outbox_->status().committed()),
      finished_before_(outbox_->status().state() == v1::WriterStatus::STATE_FINISHED),
      sealed_(already_committed_) {
  ticker_.emplace(std::min(options.flush_interval, absl::Hours(24)), [this] {
    const std::unique_lock lock(mutex_, std::try_to_lock);
    // While the service is behind, statistics are better merged here than queued.
    if (lock.owns_lock() && outbox_->empty() && !HoldsGram()) Seal({}).IgnoreError();
    overdue_ = !lock.owns_lock();
  });
}

Writer::Impl::~Impl() {
  ticker_.reset();
  Flush(/*finish=*/false, CallOptions::Within(kCloseTimeout)).IgnoreError();
}

absl::Status Writer::Impl::Observe(const std::string& layer, const TensorSource& batch,
                                   Bytes in_memory, const BatchOptions& options,
                                   const CallOptions& call) {
  ASSIGN_OR_RETURN(v1::Batch::Part part, StartPart(layer, options, options.observer.block_shape));
  // What is in memory anyway is best reduced in long runs.
  const int64_t slab = kernels::kSlabElements * (in_memory.empty() ? 1 : 256);
  const bool gram = options.role == v1::EntryKey::ROLE_GRAM;
  ASSIGN_OR_RETURN(
      const auto observer,
      Within(wire::KeyLabel(part.key()),
             kernels::Observer::Create(batch.dtype, batch.shape, options.observer, gram, slab)));
  ASSIGN_OR_RETURN(const int64_t bytes, ByteSize(batch.dtype, batch.shape));
  return Number(
      [&]() -> absl::Status {
        if (observer.empty()) return absl::OkStatus();
        if (!options_.raw) {
          ASSIGN_OR_RETURN(const Statistics statistics,
                           ReduceHere(*backend_, observer, batch, in_memory, call));
          return Accumulate(std::move(part), statistics, call);
        }
        RETURN_IF_ERROR(Seal(call));
        v1::Batch message;
        message.set_first(numbered_ + 1);
        message.set_last(numbered_ + 1);
        *part.mutable_raw() = wire::ToRaw(batch.dtype, batch.shape, options.observer);
        *message.add_parts() = std::move(part);
        RETURN_IF_ERROR(bytes > options_.max_buffered_bytes
                            ? outbox_->Lend(std::move(message), batch, bytes, call)
                            : outbox_->Push(std::move(message), batch, bytes, call));
        sealed_ = numbered_ + 1;
        return absl::OkStatus();
      },
      call);
}

absl::Status Writer::Impl::Observe(const std::string& layer, const Statistics& statistics,
                                   const BatchOptions& options, const CallOptions& call) {
  ASSIGN_OR_RETURN(v1::Batch::Part part, StartPart(layer, options, statistics.spec.block_shape));
  RETURN_IF_ERROR(wire::CheckRole(part.key(), statistics.spec));
  return Number([&] { return Accumulate(std::move(part), statistics, call); }, call);
}

absl::Status Writer::Impl::Number(absl::FunctionRef<absl::Status()> add, const CallOptions& call) {
  const std::lock_guard lock(mutex_);
  RETURN_IF_ERROR(outbox_->failure());
  RETURN_IF_ERROR(client::CheckCall(call));
  const bool is_new = numbered_ >= already_committed_;
  if (finished_ || (is_new && finished_before_)) {
    return Unready("writer %s has finished; send more under another name", Quote(status().name()));
  }
  if (reduced_bytes_ > message_bytes_ || header_bytes_ > kMaxHeaderBytes ||
      (overdue_.exchange(false) && outbox_->empty() && !HoldsGram())) {
    RETURN_IF_ERROR(Seal(call));
  }
  if (is_new) RETURN_IF_ERROR(add());
  ++numbered_;
  return absl::OkStatus();
}

absl::Status Writer::Impl::Accumulate(v1::Batch::Part part, const Statistics& statistics,
                                      const CallOptions& call) {
  if (const absl::Status valid = statistics.Validate(); !valid.ok()) {
    rejections_.push_back(wire::MakeRejection(part.key(), numbered_ + 1, 1, valid));
    header_bytes_ += static_cast<int64_t>(rejections_.back().ByteSizeLong()) + kItemBytes;
    return absl::OkStatus();
  }
  const std::pair<int, std::string> name(part.key().role(), part.key().layer());
  auto kept = reduced_.find(name);
  // Only the server knows which of two shapes is the layer's, so send them apart.
  if (kept != reduced_.end() &&
      (kept->second.statistics.spec != statistics.spec ||
       !std::ranges::equal(kept->second.part.aliases(), part.aliases()))) {
    RETURN_IF_ERROR(Seal(call));
    kept = reduced_.end();
  }
  if (kept == reduced_.end()) {
    part.set_number(numbered_ + 1);
    reduced_bytes_ += statistics.spec.bytes();
    header_bytes_ +=
        static_cast<int64_t>(part.ByteSizeLong()) + kItemBytes * (1 + part.aliases_size());
    *part.mutable_reduced() = wire::ToHeader(statistics.spec);
    Statistics values = Statistics::Empty(statistics.spec);
    values.rows = std::vector<int64_t>();
    kept = reduced_.emplace(name, Reduced{std::move(part), std::move(values)}).first;
  }
  if (const v1::StatisticsHeader counted = wire::ToHeader(statistics);
      counted.row_counts_size() > 0) {
    wire::AddRowCounts(std::array{&counted}, *kept->second.part.mutable_reduced());
    kept->second.statistics.MergeValues(statistics);
  }
  kept->second.part.set_batches(kept->second.part.batches() + 1);
  return absl::OkStatus();
}

bool Writer::Impl::HoldsGram() const {
  return std::ranges::any_of(reduced_,
                             [](const auto& each) { return each.second.statistics.spec.gram; });
}

absl::Status Writer::Impl::Seal(const CallOptions& call) {
  if (sealed_ >= numbered_) return absl::OkStatus();
  v1::Batch message;
  message.set_first(sealed_ + 1);
  message.set_last(numbered_);
  message.mutable_rejections()->Add(rejections_.begin(), rejections_.end());
  std::vector<Statistics*> parts;
  for (auto& [name, reduced] : reduced_) {
    *message.add_parts() = reduced.part;
    parts.push_back(&reduced.statistics);
  }
  RETURN_IF_ERROR(outbox_->Push(std::move(message), parts, call));
  sealed_ = numbered_;
  reduced_.clear();
  rejections_.clear();
  reduced_bytes_ = header_bytes_ = 0;
  return absl::OkStatus();
}

absl::Status Writer::Impl::Flush(bool finish, const CallOptions& call) {
  const std::lock_guard lock(mutex_);
  RETURN_IF_ERROR(Seal(call));
  finished_ = finished_ || finish;
  RETURN_IF_ERROR(outbox_->Flush(finish, call));
  const v1::WriterStatus now = status();
  const int64_t fresh =
      now.rejected_batches() - std::exchange(rejections_told_, now.rejected_batches());
  if (fresh == 0 || options_.tolerate_rejections) return absl::OkStatus();
  // Name the first of the fresh ones, or else the last that the server kept.
  int64_t seen = 0;
  std::string example;
  for (const v1::Rejection& rejection : now.rejections()) {
    example = rejection.message();
    seen += rejection.batches();
    if (seen > now.rejected_batches() - fresh) break;
  }
  return Invalid("%d of %d batches %s rejected, and the others stored: %s", fresh, now.committed(),
                 fresh == 1 ? "was" : "were", example);
}

int64_t Writer::Impl::skipped() const {
  const std::lock_guard lock(mutex_);
  return std::min(numbered_, already_committed_);
}

Writer::Writer(std::unique_ptr<Impl> impl) : impl_(std::move(impl)) {}
Writer::Writer(Writer&&) noexcept = default;
Writer& Writer::operator=(Writer&&) noexcept = default;
Writer::~Writer() = default;

absl::Status Writer::Observe(const std::string& layer, const TensorView& batch,
                             const BatchOptions& options, const CallOptions& call) {
  RETURN_IF_ERROR(Within(LayerLabel(layer), batch.Validate()));
  return impl_->Observe(layer, TensorSource::Of(batch), batch.data, options, call);
}

absl::Status Writer::Observe(const std::string& layer, const TensorSource& batch,
                             const BatchOptions& options, const CallOptions& call) {
  return impl_->Observe(layer, batch, {}, options, call);
}

absl::Status Writer::Observe(const std::string& layer, const Statistics& statistics,
                             const BatchOptions& options, const CallOptions& call) {
  return impl_->Observe(layer, statistics, options, call);
}

absl::Status Writer::Flush(const CallOptions& call) { return impl_->Flush(/*finish=*/false, call); }
absl::Status Writer::Finish(const CallOptions& call) { return impl_->Flush(/*finish=*/true, call); }
v1::WriterStatus Writer::status() const { return impl_->status(); }
int64_t Writer::skipped() const { return impl_->skipped(); }

}  // namespace quantd
