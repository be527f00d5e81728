import time


def numbered(count, start=0):
    return [{"n": n} for n in range(start, start + count)]


def drain(queue, *filters, **options):
    """Complete all that is due, and give each item's `n` in the order that they came."""
    order = []
    while item := queue.next(*filters, **options):
        order.append(item.data["n"])
        item.complete()
    return order


def events(queue, item):
    return queue.history(item)["event"].tolist()


def tamper(queue, sql, values=()):
    """Change the tables behind the queue's back."""
    db = queue._storage.db
    return db.write(lambda now: db.execute(sql, values))


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return found
