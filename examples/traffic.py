"""Prints the records of a generated refund, as JSON Lines. `tallystick.demo.traffic` shows how each is made."""

import json

from tallystick.demo.traffic import CHARTER, COMPONENTS, STATES, WORKFLOW, Run, Shop

__all__ = ["CHARTER", "COMPONENTS", "STATES", "WORKFLOW", "Run", "Shop"]

if __name__ == "__main__":
    run = Shop().refund(approver="lead-2")
    run.verification("accepted")
    for record in run.records:
        print(json.dumps(record))
