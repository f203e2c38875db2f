// Matrices whose last row of tiles is partial, as runtimes allow for FP8.
//
// The server takes whole blocks only. Rows of zeros change no tile's largest magnitude, so such a
// matrix is sent with those below it, and they are cut off what comes back.
#pragma once

#include <map>

#include "quantd/model.h"

namespace quantd::client {

class PartialTiles {
 public:
  // Fills up the weights that are to be quantized in such tiles,
  static PartialTiles Pad(const Selection& selection, Model& model);
  // or the codes that have been.
  static PartialTiles PadCodes(Model& model);

  // These two give the padded layers their own sizes back.
  void Crop(v1::TensorHeader& tensor) const;
  void Crop(v1::LayerReport& report) const;

 private:
  struct Rows {
    int64_t own;
    int64_t padded;
    int64_t cols;
    int64_t value_bytes;
  };

  void Add(const std::string& layer, int64_t tile_rows, Model& model);

  std::map<std::string, Rows> layers_;
};

}  // namespace quantd::client
