"""The parent of users' files that are imported by path. Its folder joins `sys.path`.

It is not under `dpar`, because what is defined there is taken for dpar's own code.
"""

import dpar.train.config.user_files  # noqa: F401  # Installs the finder in a spawned process.

__path__: list[str] = []
