// KV caches and attention for CPUs: the whole library, apart from kvattn/testing.
#pragma once

#include <kvattn/attention/attend.hpp>
#include <kvattn/cache/dense_cache.hpp>
#include <kvattn/view/external.hpp>
