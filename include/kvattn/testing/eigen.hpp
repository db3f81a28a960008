// Includes Eigen after the vector headers, so that g++'s warnings about those stay silenced.
#pragma once

#include <kvattn/simd/simd.hpp>

#include <Eigen/Core>
