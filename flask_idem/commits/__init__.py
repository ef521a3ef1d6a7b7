"""Holds the safety protocol: no write of the view's commits before the key's record does.

``listeners.py`` chooses whether the record joins a write or goes ahead of it, and ``journal.py``
decides what the record says. The rest serves those two. ``watch.py`` gives each connection its
listener, ``writes.py`` and ``connection.py`` count what is written, ``hold.py`` and ``pin.py``
hold commits back, and ``record_writer.py`` and ``router.py`` take the record to the fence.
"""
