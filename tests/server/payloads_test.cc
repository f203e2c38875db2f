#include "proto/transport/payloads.h"

#include <random>

#include "quantd/v1/observe.pb.h"
#include "quantd/v1/quantize.pb.h"
#include "tests/support/checks.h"

namespace quantd::testing {
namespace {

std::string TextOf(const std::vector<grpc::Slice>& slices) {
  std::string text;
  for (const grpc::Slice& slice : slices) text.append(slice.begin(), slice.end());
  return text;
}

std::string TextOf(const grpc::ByteBuffer& bytes) {
  std::vector<grpc::Slice> slices;
  EXPECT_TRUE(bytes.Dump(&slices).ok());
  return TextOf(slices);
}

grpc::ByteBuffer Cut(const std::string& text, size_t length) {
  std::vector<grpc::Slice> slices;
  for (size_t first = 0; first < text.size(); first += length)
    slices.emplace_back(text.substr(first, length));
  return {slices.data(), slices.size()};
}

TEST(PayloadsTest, ProtobufReadsWhatIsWritten) {
  for (const size_t size : {0, 1, 122, 127, 128, 16'384, 1 << 20}) {
    const std::string data(size, 'x');
    v1::ObserveRequest observe;
    ASSERT_TRUE(observe.ParseFromString(TextOf(wire::DataMessage(grpc::Slice(data)))));
    EXPECT_TRUE(observe.has_data() && observe.data() == data);
    for (const int tensor : {0, 127, 128, 70'000}) {
      v1::QuantizeRequest request;
      ASSERT_TRUE(request.ParseFromString(TextOf(wire::ChunkMessage(tensor, grpc::Slice(data)))));
      EXPECT_EQ(request.chunk().tensor(), tensor);
      EXPECT_TRUE(request.chunk().data() == data);
    }
  }
}

TEST(PayloadsTest, WhatIsReadAroundItsPayloadIsWhatProtobufReads) {
  std::mt19937 random(1);
  int taken = 0;
  int damaged_but_taken = 0;
  for (int round = 0; round < 5000; ++round) {
    v1::QuantizeRequest sent;
    sent.mutable_chunk()->set_tensor(static_cast<int32_t>(random()) >> (random() % 32));
    sent.mutable_chunk()->mutable_data()->resize(1 + random() % 300);
    for (char& byte : *sent.mutable_chunk()->mutable_data()) byte = static_cast<char>(random());
    std::string text = sent.SerializeAsString();
    const bool is_damaged = round % 2 == 1;
    if (is_damaged)
      text[random() % std::min<size_t>(text.size(), 10)] = static_cast<char>(random() % 32);
    v1::QuantizeRequest got;
    std::vector<grpc::Slice> payload;
    if (!wire::ParseAroundPayload(Cut(text, 1 + random() % 40), got, payload)) continue;
    ++(is_damaged ? damaged_but_taken : taken);
    got.mutable_chunk()->set_data(TextOf(payload));
    v1::QuantizeRequest want;
    ASSERT_TRUE(want.ParseFromString(text)) << round;
    EXPECT_EQ(got.SerializeAsString(), want.SerializeAsString()) << round;
  }
  EXPECT_EQ(taken, 2500);
  EXPECT_GT(damaged_but_taken, 0);
}

}  // namespace
}  // namespace quantd::testing
