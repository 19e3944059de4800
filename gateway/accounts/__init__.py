"""API keys: who may call, within which limits, and what each has used.

`access` turns a request's headers into a caller. Besides the config's keys it knows the `keys` that were made
by command or API, which the `key_store` keeps. The `ledger` counts tokens in memory and writes them to a
`store` (SQLite, or Valkey for several fronts) about once a second, so no ordinary request waits for a disk or
a network. `budgets` reserves tokens ahead, so that parallel requests cannot overrun a budget. Fronts with a
common store also enforce rates and concurrency together (`sharing`). While the store is down, requests are
served, and each gateway counts alone.
"""
