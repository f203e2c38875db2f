#pragma once

#include <deque>
#include <map>
#include <string>

#include "client/model/names.h"
#include "proto/wire.h"
#include "quantd/v1/quantize.pb.h"

namespace quantd {

// A list of v1::TensorHeader or of v1::Encoding, in a tenth of a vector's memory. Most of a model's
// layers differ only in their names, so a row is a name and a form that alike rows share.
template <class Message>
class TensorTable {
 public:
  void Add(Message message) {
    v1::TensorHeader& header = HeaderIn(message);
    const absl::string_view name = names_.Keep(wire::TensorName(header));
    header.clear_layer();
    const Message& form = forms_.try_emplace(message.SerializeAsString(), message).first->second;
    rows_.push_back({name, &form});
  }

  size_t size() const { return rows_.size(); }
  bool empty() const { return rows_.empty(); }

  // These stay in place for as long as the table lasts.
  absl::string_view name(size_t row) const { return rows_[row].name; }
  absl::string_view layer(size_t row) const {
    const size_t layer_and_dot = name(row).size() - HeaderIn(form(row)).role().size();
    return name(row).substr(0, std::max<size_t>(layer_and_dot, 1) - 1);
  }
  // The message without its layer's name.
  const Message& form(size_t row) const { return *rows_[row].form; }

  Message operator[](size_t row) const {
    Message message = form(row);
    HeaderIn(message).set_layer(std::string(layer(row)));
    return message;
  }

 private:
  struct Row {
    absl::string_view name;
    const Message* form;
  };

  static v1::TensorHeader& HeaderIn(v1::TensorHeader& header) { return header; }
  // NOLINTNEXTLINE(bugprone-return-const-ref-from-parameter): it is given only stored forms.
  static const v1::TensorHeader& HeaderIn(const v1::TensorHeader& header) { return header; }
  static v1::TensorHeader& HeaderIn(v1::Encoding& encoding) { return *encoding.mutable_tensor(); }
  static const v1::TensorHeader& HeaderIn(const v1::Encoding& encoding) {
    return encoding.tensor();
  }

  NameStore names_;
  std::map<std::string, Message> forms_;  // By their bytes.
  std::deque<Row> rows_;
};

using HeaderTable = TensorTable<v1::TensorHeader>;
using EncodingTable = TensorTable<v1::Encoding>;

inline int64_t TotalBytes(const HeaderTable& tensors) {
  int64_t bytes = 0;
  for (size_t i = 0; i < tensors.size(); ++i) bytes += wire::ByteSize(tensors.form(i)).value_or(0);
  return bytes;
}

}  // namespace quantd
