// Counts the test program's allocations.
#pragma once

/// Calls of any `operator new`, on any thread, so far.
long allocation_count();
