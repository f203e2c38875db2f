# What the image is built with. Debian's gRPC is 1.51, which has open CVEs. Libraries that are not
# pinned here follow gRPC's pins or are the newest, so that a rebuild picks up their fixes.
channels:
  - conda-forge
dependencies:
  - cmake
  - gxx_linux-64=14
  - ninja
  - patchelf
  - pkg-config
  - sysroot_linux-64=2.34 # The oldest glibc that the programs run on.

  - cuda-version=13.0
  - cuda-cudart-static
  - cuda-nvcc
  - cuda-nvtx-dev
  - libcublas-dev
  - libcusolver-dev

  - libgrpc=1.83
  - ca-certificates
  - cli11
  - libabseil
  - libhwy
  - libmicrohttpd
  - libpq
  - libprotobuf
  - libsqlite
  - nlohmann_json
  - openssl
  - prometheus-cpp
  - rapidjson
  - re2
  - tbb-devel
  - xxhash
  - zlib
