#include <fcntl.h>
#include <sqlite3.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <map>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "kernels/base/status.h"
#include "kernels/base/text.h"
#include "server/scheduling/budget.h"
#include "server/store/database.h"

namespace quantd::server {
namespace {

constexpr Dialect kSqlite = {"sqlite", "INTEGER", "TEXT", "BLOB", ""};
// How long another process may hold the file: before a call fails, and before a check does.
constexpr absl::Duration kLockTimeout = absl::Seconds(30);
constexpr absl::Duration kCheckTimeout = absl::Seconds(1);
constexpr int64_t kLeastFreeBytes = 1 << 20;
// Kept for the journal, so that sessions can be deleted from a full disk.
constexpr int64_t kJournalBytes = 4 << 20;
// As statfs names them: NFS, SMB, CIFS, SMB 2, Lustre, GPFS, Ceph and BeeGFS.
constexpr uint32_t kNetworkFileSystems[] = {0x6969,     0x517b,     0xff534d42, 0xfe534d42,
                                            0x0bd00bd0, 0x47504653, 0x00c36400, 0x19830326};

// One connection, used by one transaction at a time.
class Sqlite final : public Database, private Transaction {
 public:
  Sqlite(std::string path, std::function<absl::Time()> clock)
      : path_(std::move(path)), clock_(std::move(clock)) {}

  ~Sqlite() override {
    for (const auto& [sql, statement] : statements_) sqlite3_finalize(statement);
    sqlite3_close(db_);
  }

  absl::Status Open() {
    if (sqlite3_open_v2(path_.c_str(), &db_, SQLITE_OPEN_READWRITE | SQLITE_OPEN_CREATE, nullptr) !=
        SQLITE_OK) {
      return Failure();
    }
    sqlite3_busy_handler(
        db_,
        [](void* self, int tries) { return static_cast<Sqlite*>(self)->AwaitLock(tries) ? 1 : 0; },
        this);
    for (const char* pragma : {
             // So that the file can shrink. It takes effect only in a new one.
             "PRAGMA auto_vacuum = INCREMENTAL",
             // A rollback journal, because SQLite before 3.51.3 can corrupt a write-ahead log that
             // two processes share.
             "PRAGMA journal_mode = PERSIST",
             // Overwriting what is deleted would first copy all of it to the journal.
             "PRAGMA secure_delete = FAST",
             "PRAGMA synchronous = FULL",  // A commit then survives a power cut.
             "PRAGMA foreign_keys = ON",
         }) {
      RETURN_IF_ERROR(Execute(pragma));
    }
    return Execute(absl::StrCat("PRAGMA journal_size_limit = ", kJournalBytes));
  }

  const char* Kind() const override { return kSqlite.name; }

  std::string Warning() const override {
    struct statfs disk{};
    if (statfs(path_.c_str(), &disk) != 0 ||
        std::ranges::count(kNetworkFileSystems, static_cast<uint32_t>(disk.f_type)) == 0) {
      return "";
    }
    return absl::StrFormat(
        "store %s is on a network file system, where SQLite's locks may fail and corrupt it; put "
        "it "
        "on a local disk, or use PostgreSQL",
        Quote(path_));
  }

  absl::Status Check(absl::Span<const char* const> statements,
                     const char* /*large_write*/) override {
    Caller checker = Caller::Current();
    checker.deadline = absl::Now() + kCheckTimeout;
    const Caller::Scope scope(checker);
    const auto turn = turns_.Reserve(1, checker);
    if (!turn.ok()) return is_locked_out_ ? LockedOut() : checked_;
    checker.deadline = absl::Now() + kCheckTimeout;
    checked_ = InTransaction(Access::kWrite, [&](Transaction& /*self*/) {
      for (const char* statement : statements) RETURN_IF_ERROR(Execute(statement));
      RETURN_IF_ERROR(CheckSound());
      return CheckRoom();
    });
    return checked_;
  }

  absl::Status Shrink() override {
    for (bool is_shrinking = true; is_shrinking;) {
      RETURN_IF_ERROR(Caller::Current().CheckWaiting());
      RETURN_IF_ERROR(Transact(Access::kWrite, [&](Transaction& /*self*/) {
        ASSIGN_OR_RETURN(const int64_t before, FreeBytes());
        // So few pages fit in the journal's room.
        if (before > kLeastFreeBytes) RETURN_IF_ERROR(Execute("PRAGMA incremental_vacuum(384)"));
        ASSIGN_OR_RETURN(const int64_t after, FreeBytes());
        is_shrinking = after < before;
        return absl::OkStatus();
      }));
    }
    return absl::OkStatus();
  }

  absl::Status Transact(Access access,
                        absl::FunctionRef<absl::Status(Transaction&)> body) override {
    ASSIGN_OR_RETURN(const auto turn, turns_.Reserve(1, Caller::Current().Finishing()));
    return InTransaction(access, body);
  }

 private:
  absl::Status InTransaction(Access access, absl::FunctionRef<absl::Status(Transaction&)> body) {
    const absl::Cleanup end = [this] {
      if (sqlite3_get_autocommit(db_) == 0) Execute("ROLLBACK").IgnoreError();
      is_locked_out_ = false;
    };
    // A reader that turns writer could fail at once, however long it would wait.
    RETURN_IF_ERROR(Execute(access == Access::kWrite ? "BEGIN IMMEDIATE" : "BEGIN"));
    RETURN_IF_ERROR(body(*this));
    RETURN_IF_ERROR(Execute("COMMIT"));
    if (access == Access::kWrite && wants_journal_room_) ReserveJournalRoom();
    return absl::OkStatus();
  }

  // Its size and content stay, so this is safe while another process writes the journal.
  void ReserveJournalRoom() {
    const char* file = sqlite3_db_filename(db_, "main");
    if (file == nullptr || *file == '\0') return;  // It is in memory.
    const int journal = open(sqlite3_filename_journal(file), O_WRONLY | O_CLOEXEC);
    if (journal < 0) return;
    // A full disk may have room later, but a file system that cannot reserve any never will.
    wants_journal_room_ =
        fallocate(journal, FALLOC_FL_KEEP_SIZE, 0, kJournalBytes) != 0 && errno != EOPNOTSUPP;
    close(journal);
  }

  // Returns whether to try again. SQLite cannot tell when another process lets go.
  bool AwaitLock(int tries) {
    if (tries == 0) locked_since_ = absl::Now();
    const absl::Duration waited = absl::Now() - locked_since_;
    is_locked_out_ = waited > kCheckTimeout;
    if (waited > kLockTimeout || !Caller::Current().Finishing().CheckWaiting().ok()) return false;
    absl::SleepFor(absl::Milliseconds(std::min(1 + tries, 20)));
    return true;
  }

  absl::Status LockedOut() const {
    return Error(absl::StatusCode::kUnavailable, "store %s: another process holds it; try again",
                 Quote(path_));
  }

  absl::StatusOr<int64_t> FreeBytes() {
    ASSIGN_OR_RETURN(
        const auto rows,
        Query("SELECT freelist_count * page_size FROM pragma_freelist_count, pragma_page_size",
              {}));
    return rows[0][0].integer;
  }

  absl::Status CheckRoom() {
    ASSIGN_OR_RETURN(const int64_t inside, FreeBytes());
    struct statfs disk{};
    if (statfs(path_.c_str(), &disk) != 0 || disk.f_blocks == 0 ||
        inside + static_cast<int64_t>(disk.f_bavail) * disk.f_bsize >= kLeastFreeBytes) {
      return absl::OkStatus();
    }
    return Error(absl::StatusCode::kUnavailable, "store %s: its disk is full; delete sessions",
                 Quote(path_));
  }

  // Reading the whole file is too slow, unless a call has met damage in it.
  absl::Status CheckSound() {
    if (!has_met_damage_) return absl::OkStatus();
    ASSIGN_OR_RETURN(const auto rows, Query("PRAGMA quick_check(1)", {}));
    has_met_damage_ = rows[0][0].bytes != "ok";
    if (!has_met_damage_) return absl::OkStatus();
    return Error(absl::StatusCode::kDataLoss, "store %s is damaged; restore it", Quote(path_));
  }

  // A writer has the whole file to itself.
  absl::Status Lock(const std::string& /*name*/, LockMode /*mode*/) override {
    return absl::OkStatus();
  }
  const Dialect& dialect() const override { return kSqlite; }
  absl::Time Now() const override { return clock_(); }

  absl::StatusOr<std::vector<Row>> Query(absl::string_view sql,
                                         absl::Span<const Parameter> parameters) override {
    sqlite3_stmt*& statement = statements_[std::string(sql)];
    if (statement == nullptr && sqlite3_prepare_v2(db_, sql.data(), static_cast<int>(sql.size()),
                                                   &statement, nullptr) != SQLITE_OK) {
      return Failure();
    }
    const absl::Cleanup reset = [&] {
      sqlite3_reset(statement);
      sqlite3_clear_bindings(statement);
    };
    int number = 0;
    for (const Parameter& parameter : parameters) {
      const std::string name = absl::StrFormat("$%d", ++number);
      if (Bind(statement, sqlite3_bind_parameter_index(statement, name.c_str()), parameter) !=
          SQLITE_OK) {
        return Failure();
      }
    }
    std::vector<Row> rows;
    for (int result = sqlite3_step(statement); result != SQLITE_DONE;
         result = sqlite3_step(statement)) {
      if (result != SQLITE_ROW) return Failure();
      rows.push_back(CurrentRow(statement));
    }
    return rows;
  }

  static int Bind(sqlite3_stmt* statement, int index, const Parameter& parameter) {
    if (const auto* integer = std::get_if<int64_t>(&parameter)) {
      return sqlite3_bind_int64(statement, index, *integer);
    }
    // A null pointer would bind NULL.
    const auto data = [](absl::string_view bytes) { return bytes.empty() ? "" : bytes.data(); };
    if (const auto* text = std::get_if<absl::string_view>(&parameter)) {
      return sqlite3_bind_text64(statement, index, data(*text), text->size(), SQLITE_STATIC,
                                 SQLITE_UTF8);
    }
    const absl::string_view blob = std::get<Blob>(parameter).bytes;
    return sqlite3_bind_blob64(statement, index, data(blob), blob.size(), SQLITE_STATIC);
  }

  static Row CurrentRow(sqlite3_stmt* statement) {
    Row row(sqlite3_column_count(statement));
    for (int column = 0; column < std::ssize(row); ++column) {
      if (sqlite3_column_type(statement, column) == SQLITE_INTEGER) {
        row[column].integer = sqlite3_column_int64(statement, column);
      } else if (const void* bytes = sqlite3_column_blob(statement, column)) {
        row[column].bytes.assign(static_cast<const char*>(bytes),
                                 sqlite3_column_bytes(statement, column));
      }
    }
    return row;
  }

  absl::Status Failure() {
    const auto failure = [this](absl::StatusCode code, const char* way_out) {
      return Error(code, "store %s: %s; %s", Quote(path_), sqlite3_errmsg(db_), way_out);
    };
    switch (sqlite3_errcode(db_)) {
      case SQLITE_BUSY:
      case SQLITE_LOCKED:
        if (Caller::Current().is_cancelled()) return absl::CancelledError("cancelled");
        return LockedOut();
      case SQLITE_FULL:
      case SQLITE_IOERR:
      case SQLITE_NOMEM:
        return failure(absl::StatusCode::kUnavailable, "check the disk, and try again");
      case SQLITE_CANTOPEN:
      case SQLITE_READONLY:
      case SQLITE_PERM:
        return failure(
            absl::StatusCode::kFailedPrecondition,
            "check that it has not been moved, and that its folder exists and can be written");
      case SQLITE_NOTADB:
      case SQLITE_CORRUPT:
        has_met_damage_ = true;
        return failure(absl::StatusCode::kDataLoss, "restore it, or name another file");
      default:
        return failure(absl::StatusCode::kInternal, "check that it is a quantd store");
    }
  }

  const std::string path_;
  const std::function<absl::Time()> clock_;
  std::atomic<bool> is_locked_out_ = false;
  absl::Status checked_;  // Last.

  Budget turns_{{.capacity = 1}};  // Guards the rest.
  absl::Time locked_since_;
  bool wants_journal_room_ = true;
  bool has_met_damage_ = false;
  sqlite3* db_ = nullptr;
  std::map<std::string, sqlite3_stmt*> statements_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Database>> OpenSqlite(const std::string& path,
                                                     std::function<absl::Time()> clock) {
  auto database = std::make_unique<Sqlite>(path, std::move(clock));
  RETURN_IF_ERROR(database->Open());
  return database;
}

}  // namespace quantd::server
