"""Run the experiments of Liang et al. (2014), and draw its Figs. 2 to 13 and Tables I and II.

Finished work is kept, so the same command goes on where an earlier one stopped.
"""

import argparse
import multiprocessing
import os
import sys
import time
from pathlib import Path

from ddl_mpi.errors import InputError, ReportedError


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m reproduce", description=__doc__)
    parser.add_argument("--out", type=Path, required=True, metavar="DIR")
    parser.add_argument(
        "--data",
        type=Path,
        metavar="DIR",
        help="a folder with murals/ and landsat7/ (default: scikit-image's sample pictures)",
    )
    parser.add_argument("--seeds", type=int, metavar="N", help="Monte Carlo runs (default: the paper's 50)")
    parser.add_argument("--jobs", type=int, metavar="N", help="trials at a time (default: one per core)")
    parser.add_argument("--quick", action="store_true", help="every step, at a size that proves nothing")
    parser.add_argument("--draw-only", action="store_true", help="draw the trials that have finished")
    parser.add_argument(
        "--overwrite",
        action="store_true",
        help="make everything anew; earlier results go once the new are whole",
    )
    return parser.parse_args()


def _reproduce(args: argparse.Namespace) -> int:
    from ddl_mpi.cli.progress import progress
    from ddl_mpi.report.page import write_page
    from ddl_mpi.runtime.world import World
    from ddl_mpi.studies.running import run_study
    from ddl_mpi.studies.store import StudyFolder
    from ddl_mpi.studies.tables import Study
    from ddl_mpi.studies.verdict import is_complete
    from reproduce import experiments, image_tables
    from reproduce.page import paper_page
    from reproduce.pictures import gather_pictures

    if args.jobs is not None and args.jobs < 1:
        raise InputError("--jobs must be at least 1")
    if args.overwrite and args.draw_only:
        raise InputError("--overwrite would leave --draw-only nothing to draw")
    began, world = time.monotonic(), World()
    pictures = gather_pictures(args.data, args.quick)
    plans = experiments.plans(pictures.save_sites(args.out), args.seeds, args.quick)
    folders = {name: StudyFolder(args.out / name) for name in plans}
    for name, plan in plans.items():
        folders[name].adopt(plan, args.overwrite)
    if not args.draw_only:
        # The tables have a process of their own beside the trials, so that no core waits for them at the end.
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            tables = pool.apply_async(image_tables.make, (pictures, args.out, args.quick, args.overwrite))
            if args.jobs == 1:
                tables.get()
            for name, plan in plans.items():
                with progress(world, f"{name}: trial") as report:
                    run_study(plan, folders[name], world, jobs=args.jobs, report=report)
            tables.get()
    studies = {name: Study.load(folder) for name, folder in folders.items()}
    for study in studies.values():
        study.write_tables()
    page = paper_page(
        studies, image_tables.make(pictures, args.out, args.quick), pictures, args.out, args.quick
    )
    path = write_page(page, args.out)
    print(*page.verdict, f"The report is {path}, after {time.monotonic() - began:.0f} s.", sep="\n")
    return 0 if args.draw_only or all(map(is_complete, studies.values())) else 1


def main() -> int:
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    try:
        return _reproduce(_arguments())
    except ReportedError as error:
        print(f"reproduce: {error}", file=sys.stderr)
        return error.status
    except KeyboardInterrupt:
        print("reproduce: interrupted; the same command goes on from here", file=sys.stderr)
        return 1


if __name__ == "__main__":
    sys.exit(main())
