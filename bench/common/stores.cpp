#include "common/stores.hpp"

template const kvattn::detail::Kernels* kvattn::detail::any_kernels<void>(kvattn::detail::Format);
