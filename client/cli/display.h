// What quantctl shows to people.
#pragma once

#include <string>
#include <vector>

#include "absl/time/time.h"
#include "quantd/v1/report.pb.h"

namespace quantd::cli {

// Columns with a heading. Cells are made printable.
class Table {
 public:
  // The first `text_columns` are aligned left, and the rest right.
  Table(std::vector<std::string> headings, size_t text_columns);

  void Add(std::vector<std::string> row);
  std::string Text() const;

 private:
  std::vector<std::vector<std::string>> rows_;
  size_t text_columns_;
};

// "1 layer", "2 layers".
std::string Counted(int64_t count, const char* one, const char* many = nullptr);

// The layers, the totals and the notes.
std::string ReportText(const v1::Report& report);

// A bar on standard error, if that is a terminal. It is wiped at the end.
class ProgressBar {
 public:
  ProgressBar(std::string label, bool quiet);
  ProgressBar(const ProgressBar&) = delete;
  ProgressBar& operator=(const ProgressBar&) = delete;
  ~ProgressBar();

  void Update(int64_t done, int64_t total);

 private:
  std::string label_;
  bool shown_;
  absl::Time started_;
  absl::Time drawn_ = absl::InfinitePast();
};

}  // namespace quantd::cli
