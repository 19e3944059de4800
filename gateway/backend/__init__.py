"""One llama-server: starting it (`process`), calling it (`http`) and asking what it can do (`probe`).

Most of the rest tells a slow server from a hung one, since both are silent and both answer /health. A
`watchdog` follows each request. When events stop, `backend` looks for progress in /slots, and `silence` asks
whether the work in hand explains the wait, at the `pace` that this server has shown.

llama-server reports many faults of a request as 500 (`errors`), so only the transport counts against it.
"""
