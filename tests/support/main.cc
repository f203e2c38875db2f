#include <gmock/gmock.h>

#include "server/server.h"

int main(int argc, char** argv) {
  quantd::server::TuneProcess(/*arenas=*/4);
  ::testing::InitGoogleMock(&argc, argv);
  return RUN_ALL_TESTS();
}
