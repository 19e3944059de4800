"""An answer, from the backend's first event to the ending that the client gets.

`machine` is its whole life, as a state machine that does no I/O. Its steps await `commands`, which `driver`
carries out, so a test can play the backend with a script.

`attempt` is one backend's part. Its events pass through a `relay`, which parses none that is a plain token,
keeps back what `holding` and `screening` say, and writes the rest to the client and to the `transcript`.
After a crash or a pause, `resume` asks for what is missing, and a `splice` joins that to what the client has.

The ending is always held back. `repairs` may add to the answer or have it go on, `verification` holds it to
its constraints, and only then is the client told that it has ended.
"""
