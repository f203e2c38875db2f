// Which GPU an embedded server takes: that of the rank it is embedded in.
#pragma once

namespace quantd::python {

// Remembers the calling thread's current GPU, if it has one. Starts nothing of CUDA, and is false
// unless the process has loaded its driver.
bool NoteCallersGpu();

// The GPU that was last noted, or else 0. For any thread.
int CallersGpu();

}  // namespace quantd::python
