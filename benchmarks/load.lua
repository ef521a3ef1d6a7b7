-- wrk sends one payment under new keys. Its arguments are the caller and the body.

local threads = {}

function setup(thread)
  table.insert(threads, thread)
end

function init(args)
  caller, wrk.body = args[1], args[2]
  wrk.method = "POST"
  wrk.headers["Content-Type"] = "application/json"
  wrk.headers["X-Caller"] = caller
  sent, wrong = 0, 0
end

function request()
  sent = sent + 1
  wrk.headers["Idempotency-Key"] = caller .. "-" .. sent
  return wrk.format()
end

function response(status, headers)
  if status ~= 201 or headers["Idempotent-Replayed"] then
    wrong = wrong + 1
  end
end

function done(summary, latency)
  local errors = summary.errors
  local failed = errors.connect + errors.read + errors.write + errors.timeout
  for _, thread in ipairs(threads) do
    failed = failed + thread:get("wrong")
  end
  print(string.format(
    '{"requests": %d, "failed": %d, "seconds": %f, "p50": %f, "p99": %f}',
    summary.requests, failed, summary.duration / 1e6,
    latency:percentile(50) / 1e6, latency:percentile(99) / 1e6
  ))
end
