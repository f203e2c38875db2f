#include "server/rpc/parsed_size.h"

#include <google/protobuf/io/zero_copy_stream_impl_lite.h>

#include "quantd/v1/service.pb.h"
#include "server/rpc/handlers.h"
#include "tests/support/checks.h"

namespace quantd::testing {
namespace {

std::string Times(int count, const std::string& item) {
  std::string all;
  for (int i = 0; i < count; ++i) all += item;
  return all;
}

int64_t Estimate(const std::string& bytes, const google::protobuf::Message& prototype,
                 int64_t limit = 1 << 30) {
  google::protobuf::io::ArrayInputStream input(bytes.data(), static_cast<int>(bytes.size()), 100);
  return server::ParsedSize(input, prototype, limit);
}

TEST(ParsedSizeTest, IsNoLessThanProtobufsOwnCountAndNotFarMore) {
  using std::string_literals::operator""s;
  v1::QuantizeRequest start;
  start.mutable_start()->add_tensors()->mutable_shape()->Resize(10'000, 1);
  v1::ObserveRequest data;
  data.set_data(std::string(100'000, 'x'));
  const std::tuple<const char*, const google::protobuf::Message*, std::string> cases[] = {
      {"empty units", &v1::SetUnitsRequest::default_instance(), Times(10'000, "\x12\0"s)},
      {"empty reports", &v1::PutReportsRequest::default_instance(), Times(10'000, "\x12\0"s)},
      {"unknown numbers", &v1::GetSessionRequest::default_instance(), Times(10'000, "\x78\1")},
      {"unknown strings", &v1::GetSessionRequest::default_instance(), Times(10'000, "\x7a\0"s)},
      {"unknown groups", &v1::GetSessionRequest::default_instance(), Times(10'000, "\x7b\x7c")},
      {"a field of the wrong type", &v1::GetSessionRequest::default_instance(),
       Times(10'000, "\x08\1")},
      {"packed numbers", &start, start.SerializeAsString()},
      {"bytes", &data, data.SerializeAsString()},
  };
  for (const auto& [why, prototype, bytes] : cases) {
    const std::unique_ptr<google::protobuf::Message> parsed(prototype->New());
    ASSERT_TRUE(parsed->ParseFromString(bytes)) << why;
    const auto taken = static_cast<int64_t>(parsed->SpaceUsedLong());
    EXPECT_GE(Estimate(bytes, *prototype), taken) << why;
    EXPECT_LE(Estimate(bytes, *prototype), 4 * taken) << why;
  }
}

TEST(ParsedSizeTest, StopsAtItsLimit) {
  const int64_t size =
      Estimate(Times(100'000, std::string("\x12\0", 2)), v1::SetUnitsRequest(), 1000);
  EXPECT_GT(size, 1000);
  EXPECT_LT(size, 2000);
}

TEST(HandlersTest, EveryMethodOfTheProtocolHasOne) {
  const auto* service = v1::GetServerInfoRequest::descriptor()->file()->service(0);
  ASSERT_EQ(server::Handlers().size(), service->method_count());
  for (const server::Handler& handler : server::Handlers()) {
    const auto* method = service->FindMethodByName(handler.method);
    ASSERT_NE(method, nullptr) << handler.method;
    EXPECT_EQ(handler.is_streaming(), method->client_streaming()) << handler.method;
  }
}

}  // namespace
}  // namespace quantd::testing
