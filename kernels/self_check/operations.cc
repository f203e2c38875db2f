#include "kernels/self_check/operations.h"

#include <algorithm>
#include <cmath>
#include <random>

#include "absl/strings/str_cat.h"
#include "kernels/base/status.h"
#include "kernels/blocking.h"
#include "kernels/codecs/elements.h"

namespace quantd::kernels {
namespace {

struct NamedScheme {
  const char* name;
  Grid grid;
  ScaleRule rule = {};
};

constexpr Grid Packed(Grid grid) { return WithBits(grid, 4); }

constexpr float kEpsilon = 0x1p-23F;
constexpr NamedScheme kSchemes[] = {
    {"int8", IntegerGrid(-128, 127), {.divisor = 127, .min_magnitude = 1e-5F}},
    {"int12", IntegerGrid(-2048, 2047), {.divisor = 2047, .min_magnitude = 1e-5F}},
    {"int8 q/dq", IntegerGrid(-128, 127), {.divisor = 127, .one_if_zero = true}},
    {"fp8", FloatGrid(E4M3()), {.divisor = 448, .min_scale = kEpsilon, .type = DType::kBF16}},
    {"fp8 q/dq", FloatGrid(E4M3()), {.divisor = 448, .one_if_zero = true}},
    {"int4",
     Packed(IntegerGrid(-8, 7)),
     {.divisor = 7.5F, .min_scale = kEpsilon, .type = DType::kBF16}},
    {"int4 fitted to its ends",
     Packed(IntegerGrid(-8, 7)),
     {.divisor = 7, .min_scale = kEpsilon, .type = DType::kBF16, .low_divisor = 8}},
    {"int3 with signed scales",
     Packed(IntegerGrid(-4, 3)),
     {.divisor = 3,
      .min_scale = kEpsilon,
      .type = DType::kF16,
      .low_divisor = 4,
      .is_signed = true}},
    {"uint4",
     IntegerGrid(0, 15),
     {.divisor = 7.5F, .min_scale = 1e-9F, .zero_point = 8, .type = DType::kF16}},
    {"asymmetric uint4",
     Packed(IntegerGrid(0, 15)),
     {.divisor = 15, .min_scale = kEpsilon, .asymmetric = true}},
    {"asymmetric int8",
     IntegerGrid(-128, 127),
     {.divisor = 255, .min_scale = kEpsilon, .asymmetric = true, .type = DType::kBF16}},
    {"asymmetric uint16",
     IntegerGrid(0, 65535),
     {.divisor = 65535, .min_scale = kEpsilon, .asymmetric = true}},
    {"lpbq",
     Packed(IntegerGrid(-7, 7)),
     {.divisor = 7, .min_scale = kEpsilon, .multiplier_bits = 4}},
    {"truncated lpbq",
     IntegerGrid(-7, 7),
     {.divisor = 7, .min_scale = kEpsilon, .multiplier_bits = 4, .truncate = true}},
    {"nvfp4",
     Packed(FloatGrid(E2M1())),
     {.divisor = 6, .type = DType::kF8E4M3, .global_scale = 37.3F}},
    {"mxfp4", FloatGrid(E2M1()), {.divisor = 6, .type = DType::kF8E8M0}},
    {"packed mxfp4", Packed(FloatGrid(E2M1())), {.divisor = 6, .type = DType::kF8E8M0}},
    {"mxfp8", FloatGrid(E4M3()), {.divisor = 448, .type = DType::kF8E8M0}},
    {"fixed i8", FixedPointGrid(DType::kI8, 64, 1.984375F)},
    {"fixed i16", FixedPointGrid(DType::kI16, 127)},
    {"fixed i32", FixedPointGrid(DType::kI32, 9600)},
};

// What the presets do to real models, for which a backend may have kernels of its own. These cases
// are aligned, and their scales are in the source's type where the scheme's are F16 or BF16.
struct UsualCase {
  std::string_view scheme;
  int64_t block_rows;
  int64_t block_cols;
  bool is_smoothed = false;
  bool has_ranges = false;
};
constexpr UsualCase kUsualCases[] = {
    {"int4", 1, 16},
    {"int4 fitted to its ends", 1, 128},
    {"int3 with signed scales", 1, 32},
    {"asymmetric uint4", 1, 1096},
    {"lpbq", 1, 32},
    {"asymmetric int8", 1, 64},
    {"int8", 1, 2312},
    {"int8", 1, 1160, /*is_smoothed=*/true},
    {"int8", -1, -1, /*is_smoothed=*/true, /*has_ranges=*/true},
    {"int8 q/dq", -1, -1, /*is_smoothed=*/false, /*has_ranges=*/true},
    {"fp8", 1, 1160, /*is_smoothed=*/true},
    {"fp8", 24, 128},
    {"fp8 q/dq", 1, 520},
    {"mxfp8", 1, 32},
    {"nvfp4", 1, 16},
    {"packed mxfp4", 1, 32},
};

constexpr Adjustment kAdjustments[] = {Adjustment::kMultiply, Adjustment::kDivide,
                                       Adjustment::kDivideOnePlus, Adjustment::kClip};
// After the schemes and the adjustments come these, the usual cases, and the block codecs.
constexpr const char* kOtherKinds[] = {"range",   "range",   "column range",
                                       "moments", "convert", "histogram"};
constexpr uint32_t kFirstUsualKind =
    std::size(kSchemes) + std::size(kAdjustments) + std::size(kOtherKinds);
constexpr uint32_t kFirstCodecKind = kFirstUsualKind + std::size(kUsualCases);
constexpr uint32_t kKinds = kFirstCodecKind + kBlockCodecCount;
constexpr DType kFloatTypes[] = {DType::kF32, DType::kF16, DType::kBF16};
static_assert(kConformanceCycle == kKinds * std::size(kFloatTypes));

// What a case produced.
struct Outcome {
  std::vector<std::pair<std::string, std::vector<std::byte>>> exact;
  std::vector<std::pair<std::string, double>> rounded;
};

// Draws a case, and runs it on one stream. Only the engine's raw output is used,
// since the standard's distributions differ between libraries.
class Case {
 public:
  Case(uint32_t number, Stream& stream)
      : random_(number),
        stream_(stream),
        kind_(number % kKinds),
        round_(number / kKinds),
        dtype_(kFloatTypes[round_ % 3]) {}

  const std::string& description() const { return description_; }

  absl::StatusOr<Outcome> Run() {
    const size_t adjustment = kind_ - std::size(kSchemes);
    if (kind_ < std::size(kSchemes)) {
      QuantizeAnyhow(kSchemes[kind_]);
    } else if (kind_ >= kFirstCodecKind) {
      QuantizeInBlocks(BlockCodecs()[kind_ - kFirstCodecKind]);
    } else if (kind_ >= kFirstUsualKind) {
      QuantizeAsUsual(kUsualCases[kind_ - kFirstUsualKind]);
    } else if (adjustment < std::size(kAdjustments)) {
      AdjustValues(kAdjustments[adjustment]);
    } else {
      const std::string kind = kOtherKinds[adjustment - std::size(kAdjustments)];
      description_ = kind;
      kind == "histogram" ? Histogram()
      : kind == "moments" ? Moments()
      : kind == "convert" ? Convert()
                          : Range(kind == "column range");
    }
    RETURN_IF_ERROR(status_);
    return std::move(outcome_);
  }

 private:
  int64_t Below(int64_t bound) { return static_cast<int64_t>(random_() % bound); }
  bool OneIn(int64_t count) { return Below(count) == 0; }
  float Uniform() { return static_cast<float>(Below(1 << 24)) * 0x1p-23F - 1; }
  template <class T>
  T Pick(std::initializer_list<T> choices) {
    return choices.begin()[Below(std::ssize(choices))];
  }

  Blocking DrawBlocking(bool even) {
    Shape shape, block;
    const int64_t style = Below(16);
    if (style == 0) {  // Rows longer than any tile, segment or patch.
      block = {Pick<int64_t>({1, 2}), Pick<int64_t>({1, 32, 40'001, 140'008})};
      shape = {2, block[1] * (block[1] < 100 ? 40'000 / block[1] + 1 : 2)};
    } else if (style < 9) {  // Matrices as models have them.
      block = {Pick<int64_t>({1, 1, 1, 1, 8}),
               Pick<int64_t>({8, 16, 32, 64, 128, 256, 576, 2304, 9216})};
      shape = {block[0] * (1 + Below(9)), block[1] * (1 + Below(1 + 1500 / block[1]))};
    } else {
      for (int64_t axis = 1 + Below(4); axis > 0; --axis) {
        block.push_back(axis == 1 ? Pick<int64_t>({1, 1, 3, 7, 18, 33, 100}) : 1 + Below(3));
        shape.push_back(block.back() * (1 + Below(block.back() == 1 && axis == 1 ? 200 : 4)));
      }
    }
    if (even && shape.back() % 2 != 0) shape.back() *= 2;
    return Describe(Blocking::Create(shape, block).value());
  }

  Blocking Describe(Blocking blocking) {
    absl::StrAppend(&description_, ", ", DTypeName(dtype_), " ", ShapeString(blocking.shape()),
                    " in blocks of ", ShapeString(blocking.block()));
    return blocking;
  }

  // Device memory that ends with the tensor, which is sometimes unaligned.
  std::byte* Place(int64_t bytes, bool may_misalign) {
    const bool is_usual = kind_ >= kFirstUsualKind && kind_ < kFirstCodecKind;
    const int64_t offset = may_misalign && !is_usual && OneIn(6) ? 1 + Below(7) : 0;
    absl::StatusOr<Buffer> buffer = stream_.Allocate(offset + bytes);
    status_.Update(buffer.status());
    return buffer.ok() ? buffers_.emplace_back(*std::move(buffer)).get() + offset : nullptr;
  }

  std::byte* Put(Bytes bytes, bool may_misalign) {
    std::byte* device = Place(std::ssize(bytes), may_misalign);
    if (device != nullptr) stream_.Write(bytes, device);
    return device;
  }

  template <class T>
  T* PutArray(const std::vector<T>& values) {
    return reinterpret_cast<T*>(Put(std::as_bytes(std::span(values)), false));
  }

  template <class T = std::byte>
  std::vector<T> Fetch(const void* device, int64_t count) {
    std::vector<T> host(count);
    if (status_.ok()) stream_.Read(device, std::as_writable_bytes(std::span(host)));
    status_.Update(stream_.Finish());
    return host;
  }

  void Expect(const char* name, const void* device, int64_t bytes) {
    if (device != nullptr) outcome_.exact.emplace_back(name, Fetch(device, bytes));
  }

  template <class T>
  void ExpectValue(const char* name, T value) {
    const Bytes bytes = std::as_bytes(std::span(&value, 1));
    outcome_.exact.emplace_back(name, std::vector(bytes.begin(), bytes.end()));
  }

  template <class Op>
  void Issue(const Op& op) {
    if (status_.ok()) stream_.Run(op);
  }

  // Runs the operation, and returns whether its outputs mean anything.
  template <class Op>
  bool IssueWithSums(Op op, bool has_figures = true) {
    op.sums = reinterpret_cast<ErrorSums*>(Place(sizeof(ErrorSums), false));
    Issue(op);
    const ErrorSums sums = Fetch<ErrorSums>(op.sums, 1)[0];
    if (has_figures) ExpectValue("first bad input", sums.first_bad_input);
    if (has_figures && sums.first_bad_input != ErrorSums::kNone) return false;
    ExpectValue("first bad output", sums.first_bad_output);
    if (sums.first_bad_output != ErrorSums::kNone) return false;
    if (!has_figures) return true;
    ExpectValue("clipped", sums.clipped);
    ExpectValue("overflowed", sums.overflowed);
    ExpectValue("degenerate blocks", sums.degenerate_blocks);
    ExpectValue("max error", sums.max_error);
    ExpectValue("max magnitude", sums.max_magnitude);
    outcome_.rounded.insert(outcome_.rounded.end(),
                            {{"signal", sums.signal}, {"noise", sums.noise}});
    return true;
  }

  const void* DrawValues(int64_t count, bool may_poison = true) {
    const bool half = dtype_ == DType::kF16;
    magnitude_ =
        Pick({1.0F, 1.0F, 1.0F, 0.02F, 300.0F, half ? 1e-6F : 1e-25F, half ? 6e4F : 1e25F});
    std::vector<std::byte> data(count * ElementBytes(dtype_));
    for (int64_t i = 0; i < count;) {
      // Stretches of noise at several levels, of zeros, of one sign, and of ties.
      const int64_t style = Below(8);
      const float level = magnitude_ * Pick({1.0F, 1.0F, 0.3F, 0.01F});
      for (const int64_t end = std::min(count, i + 1 + Below(300)); i < end; ++i) {
        float x = Uniform() * level;
        if (style == 0) x *= 0;
        if (style == 1) x = -std::abs(x);
        if (style == 2) x = static_cast<float>(Below(29) - 14) / 16 * magnitude_;
        StoreBits(Narrow(x, dtype_), data.data(), dtype_, i);
      }
    }
    for (int64_t n = may_poison && OneIn(12) ? 2 : 0; n > 0; --n) {
      const uint32_t bits = Narrow(Pick({NAN, INFINITY, -INFINITY}), dtype_);
      StoreBits(bits, data.data(), dtype_, Below(count));
    }
    return Put(data, true);
  }

  Factors DrawFactors(const BlockLayout& layout, bool per_row) {
    std::vector<float> forward(per_row ? layout.rows : layout.cols), inverse;
    for (float& factor : forward) {
      const float significand = 1.5F + Uniform() / 2;
      factor = std::ldexp(significand, static_cast<int>(Below(9)) - 4);
      inverse.push_back(1 / factor);
    }
    absl::StrAppend(&description_, per_row ? ", row factors" : ", column factors");
    return {PutArray(forward), PutArray(inverse), per_row};
  }

  Source DrawSource(const Blocking& blocking, bool may_smooth) {
    Source source{DrawValues(blocking.elements()), dtype_, blocking.layout()};
    if (may_smooth && OneIn(3)) source.factors = DrawFactors(source.layout, OneIn(3));
    return source;
  }

  void Range(bool columns) {
    const int64_t rows = 1 + Below(300);
    const Blocking blocking =
        columns ? Describe(Blocking::Columns(rows, 1 + Below(OneIn(4) ? 600'000 / rows : 400)))
                : DrawBlocking(false);
    const int64_t blocks = blocking.blocks();
    const RangeOp op{DrawSource(blocking, true), PutArray(std::vector(blocks, INFINITY)),
                     PutArray(std::vector(blocks, OneIn(2) ? -INFINITY : magnitude_ / 2))};
    Issue(op);
    std::vector<float> min = Fetch<float>(op.min, blocks);
    std::vector<float> max = Fetch<float>(op.max, blocks);
    for (int64_t i = 0; i < blocks; ++i) {
      if (std::isnan(min[i]) || std::isnan(max[i])) min[i] = max[i] = NAN;
    }
    Expect("min", PutArray(min), 4 * blocks);
    Expect("max", PutArray(max), 4 * blocks);
  }

  void Moments() {
    // In turn: channels last or not, in whole vectors or not.
    const int64_t unit = round_ % 2 == 0 ? 8 : 1;
    const int64_t inner = round_ % 4 < 2 ? 1 : unit * Pick<int64_t>({3, 49});
    const Shape shape = {1 + Below(60), unit * (1 + Below(inner == 1 ? 1300 / unit : 5)), inner};
    const Blocking blocking = Describe(Blocking::Channels(shape, 1));
    const MomentsOp op{DrawValues(blocking.elements(), false), dtype_, shape[0], shape[1], shape[2],
                       // Sums start high, so that cancelling cannot magnify their rounding.
                       PutArray(std::vector(shape[1], 100.0 * magnitude_)),
                       PutArray(std::vector(shape[1], 0.0))};
    Issue(op);
    for (const double sum : Fetch<double>(op.sum, shape[1]))
      outcome_.rounded.emplace_back("sum", sum);
    for (const double sum : Fetch<double>(op.sum_squares, shape[1]))
      outcome_.rounded.emplace_back("sum of squares", sum);
  }

  void Histogram() {
    // In turn: in whole vectors or not.
    const int64_t elements = 8 * (1 + Below(OneIn(4) ? 40'000 : 500)) - round_ % 2;
    Describe(Blocking::Whole(elements));
    const HistogramOp op{DrawValues(elements, false), dtype_, elements,
                         PutArray(std::vector<int64_t>(kHistogramBins, UINT32_MAX))};
    Issue(op);
    Expect("counts", op.counts, int64_t{8} * kHistogramBins);
  }

  void QuantizeAnyhow(const NamedScheme& scheme) {
    description_ = scheme.name;
    const Blocking blocking = DrawBlocking(scheme.grid.bits == 4);
    const bool scaled = scheme.grid.coding != Coding::kFixedPoint;
    const Source source = DrawSource(blocking, scaled);
    Quantize(scheme, blocking, source, scaled && OneIn(4));
  }

  void QuantizeAsUsual(const UsualCase& usual) {
    NamedScheme scheme = *std::ranges::find(kSchemes, usual.scheme, &NamedScheme::name);
    if (ElementBytes(scheme.rule.type) == 2) scheme.rule.type = dtype_;
    description_ = scheme.name;
    const int64_t height = std::max<int64_t>(usual.block_rows, 1);
    const int64_t width = usual.block_cols > 0 ? usual.block_cols : 1160;
    const Shape shape = {2 * height * (1 + Below(4)),
                         width * (1 + Below(2 + 1500 / width / height))};
    const Blocking blocking =
        Describe(Blocking::Create(shape, {usual.block_rows, usual.block_cols}).value());
    Source source = DrawSource(blocking, false);
    if (usual.is_smoothed) source.factors = DrawFactors(source.layout, false);
    Quantize(scheme, blocking, source, usual.has_ranges);
  }

  void Quantize(const NamedScheme& scheme, const Blocking& blocking, const Source& source,
                bool has_ranges) {
    const Grid& grid = scheme.grid;
    const bool scaled = grid.coding != Coding::kFixedPoint;
    const int64_t blocks = blocking.blocks();
    const int64_t channels = blocking.scale_shape().empty() ? 1 : blocking.scale_shape()[0];
    const int64_t code_bytes = grid.Bytes(blocking.elements());
    const int64_t value_bytes = blocking.elements() * ElementBytes(dtype_);
    QuantizeOp op{source, grid, scheme.rule};
    if (has_ranges) {
      description_ += ", ranges given";
      std::vector<float> max(blocks);
      for (float& value : max) value = magnitude_ * Pick({0.0F, 0.4375F, 0.875F, 0.9921875F, 1.3F});
      op.min = PutArray(std::vector(blocks, OneIn(2) ? 0 : -magnitude_ / 4));
      op.max = PutArray(max);
    }
    op.codes = Place(code_bytes, true);
    if (scheme.rule.one_if_zero) op.emulated = Place(value_bytes, true);
    if (scaled) op.scales = Place(blocks * ElementBytes(op.rule.type), true);
    if (grid.coding == Coding::kInteger)
      op.zero_points = Place(blocks * ElementBytes(grid.storage), true);
    if (op.rule.multiplier_bits > 0) {
      op.rule.blocks_per_channel = blocks / channels;
      op.multipliers = reinterpret_cast<uint8_t*>(Place(blocks, true));
      op.channel_scales = reinterpret_cast<float*>(Place(4 * channels, false));
      if (op.min != nullptr && round_ % 2 == 0) {
        description_ += ", channel scales given";
        std::vector<float> given(channels);
        for (int64_t i = 0; i < channels; ++i)
          given[i] = magnitude_ / static_cast<float>(90 + i % 50);
        op.given_channel_scales = PutArray(given);
      }
    }
    if (!IssueWithSums(op)) return;
    Expect("scales", op.scales, blocks * ElementBytes(op.rule.type));
    Expect("zero points", op.zero_points, blocks * ElementBytes(grid.storage));
    Expect("multipliers", op.multipliers, blocks);
    Expect("channel scales", op.channel_scales, 4 * channels);
    Expect("codes", op.codes, code_bytes);
    Expect("emulated values", op.emulated, value_bytes);
    Restore({op.codes, grid, op.source.layout, op.scales, op.rule.type, op.rule.global_scale,
             op.zero_points, op.source.factors});
  }

  void QuantizeInBlocks(const BlockCodec& codec) {
    description_ = codec.name;
    const Shape shape = {1 + Below(9), codec.values * (1 + Below(2 + 600 / codec.values))};
    const Blocking blocking = Describe(Blocking::Create(shape, {1, codec.values}).value());
    QuantizeOp op{DrawSource(blocking, false), CodecGrid(codec)};
    const BlockLayout& layout = op.source.layout;
    if (OneIn(3)) op.source.factors = DrawFactors(layout, false);
    if (round_ % 2 == 0) op.importance = DrawFactors(layout, false).forward;
    const int64_t code_bytes = op.grid.Bytes(blocking.elements());
    const int64_t value_bytes = blocking.elements() * ElementBytes(dtype_);
    op.codes = Place(code_bytes, true);
    if (OneIn(4)) op.emulated = Place(value_bytes, true);
    if (!IssueWithSums(op)) return;
    Expect("blocks", op.codes, code_bytes);
    Expect("emulated values", op.emulated, value_bytes);
    Restore({.codes = op.codes, .grid = op.grid, .layout = layout, .factors = op.source.factors});
  }

  void Convert() {
    const Blocking blocking = DrawBlocking(false);
    Restore({DrawValues(blocking.elements()),
             {.coding = Coding::kPlain, .storage = dtype_},
             blocking.layout()});
  }

  void Restore(DequantizeOp op) {
    op.dtype = kFloatTypes[Below(3)];
    const int64_t bytes = op.layout.rows * op.layout.cols * ElementBytes(op.dtype);
    op.values = Place(bytes, true);
    if (IssueWithSums(op, /*has_figures=*/false)) Expect("dequantized values", op.values, bytes);
  }

  void AdjustValues(Adjustment kind) {
    description_ = absl::StrCat("adjustment ", static_cast<int>(kind));
    const Blocking blocking = DrawBlocking(false);
    const BlockLayout layout = blocking.layout();
    const void* data = DrawValues(blocking.elements());
    const Factors factors =
        kind == Adjustment::kClip && OneIn(2) ? Factors{} : DrawFactors(layout, OneIn(3));
    const int64_t bytes = blocking.elements() * ElementBytes(dtype_);
    const AdjustOp op{data,
                      dtype_,
                      layout.rows,
                      layout.cols,
                      kind,
                      factors.forward,
                      factors.per_row,
                      magnitude_ / 2,
                      Place(bytes, true)};
    if (IssueWithSums(op)) Expect("values", op.values, bytes);
  }

  std::mt19937 random_;
  Stream& stream_;
  const uint32_t kind_;
  const uint32_t round_;
  const DType dtype_;
  float magnitude_ = 1;
  std::string description_;
  std::vector<Buffer> buffers_;
  absl::Status status_;
  Outcome outcome_;
};

// Empty if the two agree.
std::string FirstDifference(const Outcome& wanted, const Outcome& got) {
  for (size_t i = 0; i < wanted.exact.size(); ++i) {
    const auto& [name, bytes] = wanted.exact[i];
    const auto [own, other] = std::ranges::mismatch(bytes, got.exact.at(i).second);
    if (own == bytes.end()) continue;
    return absl::StrFormat("%s: byte %d is %02x, not %02x", name, own - bytes.begin(),
                           static_cast<int>(*other), static_cast<int>(*own));
  }
  for (size_t i = 0; i < wanted.rounded.size(); ++i) {
    const auto& [name, value] = wanted.rounded[i];
    const double other = got.rounded.at(i).second;
    if (!(std::abs(other - value) <= 1e-4 * std::abs(value)))
      return absl::StrFormat("%s is %g, not %g", name, other, value);
  }
  return "";
}

}  // namespace

absl::Status CheckConformance(uint32_t number, Backend& reference, Backend& subject) {
  constexpr int64_t kCaseBytes = int64_t{16} << 20;
  std::string description;
  const auto run = [&](Backend& backend) -> absl::StatusOr<Outcome> {
    ASSIGN_OR_RETURN(const auto stream, backend.NewStream(kCaseBytes));
    Case drawn(number, *stream);
    absl::StatusOr<Outcome> outcome = drawn.Run();
    description = absl::StrCat("case ", number, " (", drawn.description(), ")");
    return Within(description, std::move(outcome));
  };
  ASSIGN_OR_RETURN(const Outcome wanted, run(reference));
  ASSIGN_OR_RETURN(const Outcome got, run(subject));
  const std::string difference = FirstDifference(wanted, got);
  if (difference.empty()) return absl::OkStatus();
  return Error(absl::StatusCode::kInternal, "%s: %s", description, difference);
}

}  // namespace quantd::kernels
