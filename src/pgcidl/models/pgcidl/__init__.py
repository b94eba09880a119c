"""Private. The PG-CIDL models: `v3` for classes, `number`, and the published one in `paper`."""

CITATION = "based on PG-CIDL; Li, Bozorgtabar, Ping, Huang and Qin"
