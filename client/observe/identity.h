#pragma once

#include <string>

#include "quantd/v1/observe.pb.h"

namespace quantd::client {

// Fills in a writer's name, host and rank.
//
// Without a `name` of its own, a writer under torchrun, Slurm or Open MPI is called
// JOB/RANK/RANDOM. The random part keeps it from resuming an earlier one, and so from skipping
// batches that are new. That it stands for an earlier one is told by its rank, with the number of
// unnamed writers of the session before it in its process; and by its launch, which is the job and
// the command line.
void Identify(const std::string& name, v1::ObserveRequest::Open& open);

}  // namespace quantd::client
