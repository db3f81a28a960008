#include "common/stores.hpp"

template const kvattn::detail::Kernels* kvattn::detail::any_kernels<void>(kvattn::Precision);
template const kvattn::detail::ChannelKernels* kvattn::detail::any_channel_kernels<void>(
    kvattn::detail::Format);
