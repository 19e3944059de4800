"""The configuration: its model (`settings`), how it is read (`load`), and how a change is noticed.

Settings are frozen, and a reload makes new ones. They are read as people type them, and each fault names its
file, its key and a fix. A faulty reload changes nothing, except that it still revokes keys (`keyring`).
"""
