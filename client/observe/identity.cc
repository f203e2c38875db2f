#include "client/observe/identity.h"

#include <unistd.h>

#include <array>
#include <cstdlib>
#include <fstream>
#include <map>
#include <mutex>
#include <optional>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "kernels/base/text.h"
#include "proto/wire.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

namespace quantd::client {
namespace {

// The variables that a launcher sets. The first of these may run inside the others.
struct Launcher {
  const char* rank;
  const char* ranks;
};
constexpr Launcher kLaunchers[] = {{"RANK", "WORLD_SIZE"},
                                   {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"},
                                   {"SLURM_PROCID", "SLURM_NTASKS"}};

absl::string_view Variable(const char* name) { return absl::NullSafeStringView(std::getenv(name)); }

std::string Plain(absl::string_view text) { return Abridge(Printable(text), 200); }

// A forked process has its parent's variables, but is not that rank.
const pid_t kFirstProcess = getpid();

// In a job of more than one.
std::optional<int> Rank() {
  for (const Launcher& launcher : kLaunchers) {
    int rank = 0;
    int ranks = 0;
    if (absl::SimpleAtoi(Variable(launcher.rank), &rank) &&
        absl::SimpleAtoi(Variable(launcher.ranks), &ranks) && ranks > 1 &&
        getpid() == kFirstProcess) {
      return rank;
    }
  }
  return std::nullopt;
}

// Without an id, by the launcher's process, which outlasts the ranks that it restarts.
std::string JobId() {
  absl::string_view job = Variable("TORCHELASTIC_RUN_ID");
  if (job.empty() || job == "none") job = Variable("SLURM_JOB_ID");
  return job.empty() ? absl::StrCat("pid", getppid()) : Plain(job);
}

uint64_t CommandDigest() {
  std::ifstream file("/proc/self/cmdline");
  const std::string command(std::istreambuf_iterator<char>(file), {});
  return XXH3_64bits(command.data(), command.size());
}

int64_t CountWriter(const v1::SessionRef& session) {
  static std::mutex mutex;
  static auto& counts = *new std::map<std::string, int64_t>;
  const std::lock_guard lock(mutex);
  return ++counts[session.incarnation()];
}

}  // namespace

void Identify(const std::string& name, v1::ObserveRequest::Open& open) {
  std::array<char, 256> host{};
  if (gethostname(host.data(), host.size() - 1) == 0) open.set_host(Plain(host.data()));
  open.set_writer(name.empty() ? wire::RandomName() : name);
  const std::optional<int> rank = Rank();
  if (!name.empty() || !rank) return;
  open.set_writer(absl::StrCat(JobId(), "/", *rank, "/", open.writer().substr(0, 12)));
  open.set_rank(absl::StrCat(*rank, "/", CountWriter(open.session())));
  open.set_launch(absl::StrCat(JobId(), "/", absl::Hex(CommandDigest())));
}

}  // namespace quantd::client
