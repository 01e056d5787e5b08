"""Writes the page that shows a run's state to someone who browses the store."""

import time

from ...core.run.health import progress_text
from ...core.stores.store import Manifest


def status_page(manifest: Manifest) -> str:
    def at(seconds: float) -> str:
        return time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(seconds))

    beat, backed_up = manifest["heartbeat"], manifest["position"]
    lines = [beat["state"], *progress_text(beat).split("  "), f"as of {at(beat['time'])}"]
    lines.append(f"backed up: step {backed_up[1]}, {at(manifest['backup_time'])}" if backed_up else "no backup yet")
    errors = {"BACKUP FAILED": manifest["backup_error"], "error": beat["error"]}
    lines += [f"{label}: {' '.join(text.split())}" for label, text in errors.items() if text]
    # Indented, so that Markdown shows whatever an error quotes as text.
    return "# Status\n\n" + "".join(f"    {line}\n" for line in lines)
