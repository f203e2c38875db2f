#pragma once

#include <string>

namespace quantd {

// How a client checks the server, and shows who it is. Files are read again as
// they change, so a long job outlives their rotation.
struct Credentials {
  // Use TLS, with the system's authorities unless `tls_ca` is set. The next four imply it.
  bool tls = false;
  // The paths of PEM files. A certificate and its key are for mutual TLS.
  std::string tls_ca = {};
  std::string tls_cert = {};
  std::string tls_key = {};
  // The name in the server's certificate, if it is not the one in the address.
  std::string tls_server_name = {};

  // A bearer token, or the path of a file that holds one.
  std::string token = {};
  std::string token_file = {};
  // Allows sending it beyond this machine without TLS.
  bool insecure = false;

  // Fills in what is not set from QUANTD_TOKEN, QUANTD_TOKEN_FILE, QUANTD_SERVER_CA,
  // QUANTD_CLIENT_CERT and QUANTD_CLIENT_KEY.
  Credentials WithEnvironment() const;
};

}  // namespace quantd
