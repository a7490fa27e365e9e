// Whether Python objects are as they were, for torch_gemm/fusion/guards.py.
//
// A layer's weights have pushed those objects out of the cache by the time of its next call. Python
// would touch every key and value to compare them, which takes as long as a small layer's products.
#include <cstdint>
#include <span>

// Python's stable ABI, declared here so that the build needs none of its headers.
extern "C" {
using Object = void*;
intptr_t PyDict_Size(Object dict);
int PyDict_Next(Object dict, intptr_t* position, Object* key, Object* value);
intptr_t PyList_Size(Object list);
Object PyList_GetItem(Object list, intptr_t index);
Object PyObject_GetAttr(Object owner, Object name);
void Py_DecRef(Object object);
}

namespace {

struct Table {
  Object object;
  intptr_t is_list, size;
};

struct Attribute {
  Object owner, name, value;
};

// `contents` moves past the table's items, or its keys and values.
bool holds(const Table& table, const Object*& contents) {
  if (table.size != (table.is_list ? PyList_Size : PyDict_Size)(table.object)) return false;
  for (intptr_t index = 0, position = 0; index < table.size; ++index) {
    if (table.is_list) {
      if (PyList_GetItem(table.object, index) != *contents++) return false;
      continue;
    }
    Object key, value;
    if (!PyDict_Next(table.object, &position, &key, &value)) return false;
    if (key != *contents++ || value != *contents++) return false;
  }
  return true;
}

}  // namespace

// `words` has the numbers of tables and of attributes, those, and then the tables' contents. The
// caller holds the GIL, and keeps every object alive. A missing attribute leaves its error set.
extern "C" __attribute__((visibility("default"))) int fastgemm_unchanged(const intptr_t* words) {
  const std::span tables(reinterpret_cast<const Table*>(words + 2), words[0]);
  const std::span attributes(reinterpret_cast<const Attribute*>(tables.data() + tables.size()),
                             words[1]);
  for (const Table& table : tables) __builtin_prefetch(table.object);
  for (const Attribute& attribute : attributes) __builtin_prefetch(attribute.owner);
  auto* contents = reinterpret_cast<const Object*>(attributes.data() + attributes.size());
  for (const Table& table : tables) {
    if (!holds(table, contents)) return 0;
  }
  for (const Attribute& attribute : attributes) {
    const Object found = PyObject_GetAttr(attribute.owner, attribute.name);
    Py_DecRef(found);
    if (found != attribute.value) return 0;
  }
  return 1;
}
