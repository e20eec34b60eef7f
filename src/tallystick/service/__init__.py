"""The parties that sign: the service that commits, the approver and the verifier."""
