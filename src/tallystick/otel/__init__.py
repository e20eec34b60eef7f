"""OpenTelemetry spans to closed records. It keeps no state, so a span gives the same record however it arrives."""
