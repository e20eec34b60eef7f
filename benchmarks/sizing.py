"""What one PostgreSQL primary takes: from collectors, and at most, when its lock is never free."""

import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from statistics import median

from tallystick.home import Home
from tallystick.log import ingest
from tallystick.log.postgres.session import Session
from tallystick.log.tokens import Tokens
from tallystick.otel.requests import shares_of

from bench import ROUNDS, row
from collecting import BURST, requests_of, send, serving
from corpus import SECRET, new_log
from databases import free_port
from span_traffic import Agents


def sizing(bench):
    agents = Agents(bench.options.seed)
    alone = through_collectors(bench, agents, None, 1)
    for count in (1, 3):
        rate = through_collectors(bench, agents, bench.postgres.new_url(), count)
        row(
            f"OTLP on PostgreSQL, {count} collector{'s' * (count > 1)}, beside one on SQLite",
            rate,
            alone,
            "/s",
            ">= 0.5",
        )
    for size in (512, 20, 1):
        with new_log(bench, None, bench.postgres.new_url()) as log:
            rate, trips = under_the_lock(log, requests_of(agents, min(BURST, 1000 * size), size))
        row(f"Spans that the lock lets through, {size} to a commit of {trips} round trips", rate, None, "/s")


def through_collectors(bench, agents, url, count):
    with new_log(bench, None, url) as log, closing(Tokens(Home(log.home))) as tokens, ExitStack() as stack:
        token, ports = {"Authorization": f"Bearer {tokens.create(['ingest'])[0]}"}, [free_port() for _ in range(count)]
        for port in ports:
            words = ["serve", "--port", str(port), "--home", bench.scratch() if url else log.home]
            settings = {"TALLYSTICK_SECRET": SECRET, "TALLYSTICK_DATABASE_URL": url or ""}
            settings["TALLYSTICK_MASTER_KEY_FILE"] = str(Home(log.home).master_key_file) if url else ""
            stack.enter_context(serving([sys.executable, "-m", "tallystick", *words], port, **settings))
            send(requests_of(agents, 100, 50), 1, token, port)
        time.sleep(3)
        rates, before = [], log.size
        for _ in range(ROUNDS):
            bodies, started = requests_of(agents, BURST, 512), time.perf_counter()
            with ThreadPoolExecutor(6) as pool:
                list(pool.map(lambda n, bodies=bodies: send(bodies[n::6], 1, token, ports[n % count]), range(6)))
            rates.append(BURST / (time.perf_counter() - started))
        if log.size != before + ROUNDS * BURST:
            sys.exit("acknowledged spans were lost")
    return median(rates)


def under_the_lock(log, bodies):
    """The batches are prepared beforehand, as other machines' cores would have."""
    writer, trips, run = log._writer, [], Session._run
    shares = ([*shares_of(body, in_protobuf=True)] for body in bodies)
    first, *batches = (ingest._prepare(writer.intake, log.secrets.shared, each, None)[0] for each in shares)
    writer.commit(lambda _: first)
    started = time.perf_counter()
    accepted = sum(writer.commit(lambda _, batch=batch: batch)[1] for batch in batches[:-9])
    rate = accepted / (time.perf_counter() - started)
    try:
        Session._run = lambda *arguments, **named: (trips.append(trips.pop() + 1), run(*arguments, **named))[1]
        for batch in batches[-9:]:
            trips.append(0)
            writer.commit(lambda _, batch=batch: batch)
    finally:
        Session._run = run
    return rate, median(trips)
