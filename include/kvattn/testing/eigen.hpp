// Includes Eigen after the vector headers, so that g++'s warnings about those stay silenced.
#pragma once

#include <kvattn/simd/intrinsics.hpp>

#include <Eigen/Core>
