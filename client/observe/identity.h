#pragma once

#include <string>

#include "quantd/v1/observe.pb.h"

namespace quantd::client {

// Fills in a writer's name, host and rank.
//
// Without a `name` of its own, a writer under torchrun, Slurm or Open MPI is called
// JOB/RANK/RANDOM. The random part keeps it from resuming an earlier one, and so from skipping
// batches that are new. Its `rank` tells the session that it stands for the same writer all the
// same: that of the same job, rank and command line, and with as many unnamed writers of the
// session before it in its process.
void Identify(const std::string& name, v1::ObserveRequest::Open& open);

}  // namespace quantd::client
