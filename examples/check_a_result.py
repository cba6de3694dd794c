"""Checks a finished folder again, as before an upload, and fails if any check does.

python examples/check_a_result.py out
"""

import sys

import qtool

verdict = qtool.verify(sys.argv[1])
for check in verdict.checks:
    print(f"{check.name}: {check.status}. {check.detail}")
if not verdict.ok:
    sys.exit(1)
