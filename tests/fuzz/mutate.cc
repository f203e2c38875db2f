// Mutates a message by reflection, towards the values where faults tend to be.
#include <cfloat>
#include <cmath>
#include <random>

#include "google/protobuf/descriptor.h"
#include "tests/fuzz/fuzz.h"

namespace quantd::fuzz {
namespace {

using google::protobuf::FieldDescriptor;
using google::protobuf::Message;
using google::protobuf::Reflection;

constexpr int64_t kIntegers[] = {-129,
                                 -128,
                                 -127,
                                 -8,
                                 -7,
                                 12,
                                 15,
                                 16,
                                 17,
                                 31,
                                 32,
                                 33,
                                 63,
                                 64,
                                 65,
                                 127,
                                 128,
                                 129,
                                 255,
                                 256,
                                 1000,
                                 32'767,
                                 65'535,
                                 65'536,
                                 65'537,
                                 1 << 20,
                                 1 << 24,
                                 INT32_MAX,
                                 INT32_MIN,
                                 int64_t{1} << 31,
                                 int64_t{1} << 32,
                                 int64_t{1} << 40,
                                 int64_t{1} << 56,
                                 int64_t{1} << 61,
                                 int64_t{1} << 62,
                                 INT64_MAX - 1,
                                 INT64_MAX,
                                 INT64_MIN};
constexpr double kReals[] = {0,       -0.0,         1,         -1,      0.5,      4.5,
                             99.9,    100,          448,       65'504,  1e-5,     1e-20,
                             1e20,    FLT_TRUE_MIN, FLT_MIN,   FLT_MAX, -FLT_MAX, DBL_TRUE_MIN,
                             DBL_MAX, INFINITY,     -INFINITY, NAN};
constexpr const char* kTexts[] = {"",
                                  "a",
                                  "b",
                                  "c",
                                  "s",
                                  "a.b",
                                  ".",
                                  ".*",
                                  "(",
                                  "q_proj",
                                  "k_proj",
                                  "x.experts.w1",
                                  "weight",
                                  "bias",
                                  "input",
                                  "scales",
                                  "zero_points",
                                  "weight_packed",
                                  "input_scale",
                                  "global_scale",
                                  "psqt_weight",
                                  "virtual_weight",
                                  "\x1b\n\"%s'",
                                  "\xC3\xA9"};

class Mutator {
 public:
  Mutator(Message& root, uint32_t seed) : random_(seed) { Collect(root); }

  void Run() {
    Message& message = *OneOf(messages_);
    const Reflection& reflection = *message.GetReflection();
    std::vector<const FieldDescriptor*> fields;
    if (Below(2) == 0) reflection.ListFields(message, &fields);
    const google::protobuf::Descriptor& type = *message.GetDescriptor();
    if (type.field_count() == 0) return;
    const FieldDescriptor& field =
        fields.empty() ? *type.field(Below(type.field_count())) : *OneOf(fields);
    const int size = field.is_repeated() ? reflection.FieldSize(message, &field) : 0;
    const bool is_message = field.cpp_type() == FieldDescriptor::CPPTYPE_MESSAGE;
    const bool remove = Below(6) == 0;
    if (size == 0) return remove ? reflection.ClearField(&message, &field) : Set(message, field);
    // Adding and removing work on the last element, so another is brought there.
    const int index = Below(size);
    const auto move_last_to = [&](int last) {
      for (int i = last; i > index; --i) reflection.SwapElements(&message, &field, i, i - 1);
    };
    const bool add = !remove && (is_message || Below(4) == 0);
    if (!add) {
      for (int i = index; i + 1 < size; ++i) reflection.SwapElements(&message, &field, i, i + 1);
      reflection.RemoveLast(&message, &field);
    }
    if (remove) return;
    Set(message, field);
    if (!add || Below(2) == 0) move_last_to(add ? size : size - 1);
  }

 private:
  int Below(size_t count) { return static_cast<int>(random_() % count); }
  template <class List>
  std::ranges::range_value_t<List> OneOf(const List& list) {
    return list[Below(std::size(list))];
  }

  void Collect(Message& message) {
    messages_.push_back(&message);
    const Reflection& reflection = *message.GetReflection();
    std::vector<const FieldDescriptor*> fields;
    reflection.ListFields(message, &fields);
    for (const FieldDescriptor* field : fields) {
      if (field->cpp_type() != FieldDescriptor::CPPTYPE_MESSAGE) continue;
      if (!field->is_repeated()) Collect(*reflection.MutableMessage(&message, field));
      for (int i = 0; field->is_repeated() && i < reflection.FieldSize(message, field); ++i)
        Collect(*reflection.MutableRepeatedMessage(&message, field, i));
    }
  }

  int64_t Integer() { return Below(2) == 0 ? Below(12) - 2 : OneOf(kIntegers); }
  double Real() { return Below(2) == 0 ? std::normal_distribution()(random_) : OneOf(kReals); }
  std::string Text() { return Below(40) == 0 ? std::string(1023 + Below(3), 'n') : OneOf(kTexts); }

  // Usually a copy of another of its type, which is likelier to be valid than an empty one.
  Message* Like(const Message& message, const FieldDescriptor& field) {
    std::vector<Message*> kin;
    std::ranges::copy_if(messages_, std::back_inserter(kin), [&](const Message* other) {
      return other->GetDescriptor() == field.message_type();
    });
    Message* made =
        message.GetReflection()->GetMessageFactory()->GetPrototype(field.message_type())->New();
    if (!kin.empty() && Below(4) > 0) made->CopyFrom(*OneOf(kin));
    return made;
  }

  // Sets the field, or adds to it.
  void Set(Message& message, const FieldDescriptor& field) {
    const auto put = [&](auto set, auto add, auto value) {
      (message.GetReflection()->*(field.is_repeated() ? add : set))(&message, &field,
                                                                    std::move(value));
    };
    const Reflection& reflection = *message.GetReflection();
    switch (field.cpp_type()) {
      case FieldDescriptor::CPPTYPE_INT32:
        return put(&Reflection::SetInt32, &Reflection::AddInt32, static_cast<int32_t>(Integer()));
      case FieldDescriptor::CPPTYPE_UINT32:
        return put(&Reflection::SetUInt32, &Reflection::AddUInt32,
                   static_cast<uint32_t>(Integer()));
      case FieldDescriptor::CPPTYPE_INT64:
        return put(&Reflection::SetInt64, &Reflection::AddInt64, Integer());
      case FieldDescriptor::CPPTYPE_UINT64:
        return put(&Reflection::SetUInt64, &Reflection::AddUInt64,
                   static_cast<uint64_t>(Integer()));
      case FieldDescriptor::CPPTYPE_DOUBLE:
        return put(&Reflection::SetDouble, &Reflection::AddDouble, Real());
      case FieldDescriptor::CPPTYPE_FLOAT:
        return put(&Reflection::SetFloat, &Reflection::AddFloat, static_cast<float>(Real()));
      case FieldDescriptor::CPPTYPE_BOOL:
        return put(&Reflection::SetBool, &Reflection::AddBool, Below(3) > 0);
      case FieldDescriptor::CPPTYPE_ENUM:
        return put(&Reflection::SetEnumValue, &Reflection::AddEnumValue,
                   Below(20) == 0
                       ? static_cast<int>(Integer())
                       : Below(Below(2) == 0 ? 4 : field.enum_type()->value_count() + 1));
      case FieldDescriptor::CPPTYPE_STRING:
        return put(&Reflection::SetString, &Reflection::AddString, Text());
      case FieldDescriptor::CPPTYPE_MESSAGE:
        return field.is_repeated()
                   ? reflection.AddAllocatedMessage(&message, &field, Like(message, field))
                   : reflection.SetAllocatedMessage(&message, Like(message, field), &field);
    }
  }

  std::minstd_rand random_;
  std::vector<Message*> messages_;
};

}  // namespace

void Mutate(Message& message, uint32_t seed) { Mutator(message, seed).Run(); }

}  // namespace quantd::fuzz
