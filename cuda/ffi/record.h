// A record is a struct of scalars. An array of records crosses the FFI as one buffer per field, and
// each buffer has its field's name.
#pragma once

#include "ffi/array.h"

namespace jax_ops {

template <class... Fields>
struct FieldTypes {};
template <class... Fields>
FieldTypes<Fields...> types_of(Fields...);

template <class F, class... Fields>
INLINE void visit_fields(F f, Fields&... fields) {
  int index = 0;
  (f(index++, fields), ...);
}

// FIELDS makes a struct a record. It goes after the fields and lists them. The method each_field
// then calls f(index, field) for each of them.
#define FIELDS(...)                                   \
  static constexpr const char* kNames = #__VA_ARGS__; \
  using Types = decltype(types_of(__VA_ARGS__));      \
  template <class F>                                  \
  INLINE void each_field(F f) {                       \
    visit_fields(f, __VA_ARGS__);                     \
  }

template <class Record>
const char* field_name(int index) {
  static const std::vector<std::string> names = names_in(Record::kNames);
  return names[index].c_str();
}

// The results that hold an array of Records. Floating-point fields are stored as A. A field is not
// stored if the call omits its result.
template <class Record, class A, class Types = typename Record::Types>
struct RecordResults;

template <class Record, class A, class... Fields>
struct RecordResults<Record, A, FieldTypes<Fields...>> {
  template <class Field>
  using Stored = std::conditional_t<std::is_integral_v<Field>, Field, A>;
  void* data[sizeof...(Fields)];

  RecordResults(const Call& call, int64_t size) {
    int i = 0;
    ((data[i] =
          call.lacks(field_name<Record>(i))
              ? nullptr
              : data_of<Stored<Fields>>(call.result(field_name<Record>(i)).require_size(size)),
      ++i),
     ...);
  }

  INLINE void set(int64_t index, Record record) const {
    record.each_field([&](int i, auto value) {
      if (data[i]) static_cast<Stored<decltype(value)>*>(data[i])[index] = value;
    });
  }
};

// The operands that hold an array of Records. They have type A and broadcast to the main buffer.
template <class Record, class A, class Types = typename Record::Types>
struct RecordOperands;

template <class Record, class A, class... Fields>
struct RecordOperands<Record, A, FieldTypes<Fields...>> {
  Broadcast<A> operands[sizeof...(Fields)];

  RecordOperands(const Functor& functor) {
    for (size_t i = 0; i < sizeof...(Fields); ++i) {
      // Released exports omit the operands of fields that were added later. Those fields read as
      // NaN.
      if (!functor.call.lacks(field_name<Record>(i)))
        operands[i] = functor.operand(field_name<Record>(i));
    }
  }

  INLINE Record get(int64_t index) const {
    Record record;
    record.each_field([&](int i, A& field) {
      field = operands[i].values.data ? operands[i].template get<A>(index) : kNaN<A>;
    });
    return record;
  }
};

}  // namespace jax_ops
