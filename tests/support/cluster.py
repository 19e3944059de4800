"""Real nodes, and fronts over them."""

from tests.support.served import Served, chat_model

SECRET = "between-front-and-node"


def node(secret=SECRET):
    """Not started. Its client holds the cluster secret, so it can read /status."""
    models = {"chat": chat_model(preload=True, aliases=["gpt-4o-mini"])}
    return Served({"models": models, "cluster_secret": secret}, key=secret)


def front_config(urls, **config):
    return {"nodes": list(urls), "cluster_secret": SECRET} | config


def states(front):
    return {each["url"]: each["state"] for each in front.http.get("/status").json()["nodes"]}


def served_by(node):
    """How many chat requests it has finished."""
    return node.metric("requests_total", model="chat", code="ok")
