"""Keeps a fork out of the short steps that a child could not recover from.

A child has only the thread that forked, but all of its parent's descriptors, and every lock as it was at that moment.
"""

import os
import threading

postponed = threading.RLock()  # a fork waits while another thread holds this

os.register_at_fork(before=postponed.acquire, after_in_parent=postponed.release, after_in_child=postponed.release)
