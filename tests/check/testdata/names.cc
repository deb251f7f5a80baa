// A C++ program that leaks from several kinds of function.

#include <infiniband/verbs.h>

static ibv_context *context;

namespace store {
struct Endpoint {
	__attribute__((noinline)) bool construct() { return ibv_alloc_pd(context); }
};

template <typename T> struct Pool {
	__attribute__((noinline)) bool write(T) { return ibv_create_cq(context, 1, nullptr, nullptr, 0); }
};

namespace {
struct Hidden {
	__attribute__((always_inline)) bool inlined() { return ibv_alloc_pd(context); }
};
} // namespace
} // namespace store

int main()
{
	context = ibv_open_device(*ibv_get_device_list(nullptr));
	return !(store::Endpoint().construct() && store::Pool<int>().write(1) && store::Hidden().inlined());
}
