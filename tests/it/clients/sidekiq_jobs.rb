# Loaded by the `sidekiq` program, which then works off the jobs queued here.
require "sidekiq/api"

class Tally
  include Sidekiq::Worker

  def perform(amount)
    Sidekiq.redis { |redis| redis.incrby("tally", amount) }
  end
end

class Broken
  include Sidekiq::Worker
  sidekiq_options retry: 0

  def perform
    raise "as planned"
  end
end

def wait_until
  sleep 0.02 until yield
end

Sidekiq.configure_server do |config|
  config.options[:poll_interval_average] = 0.1
  config.on(:startup) do
    Thread.abort_on_exception = true
    Thread.new do
      Sidekiq::Client.push_bulk("class" => Tally, "args" => (1..20).map { |n| [n] })
      Tally.perform_in(0.2, 1000)
      Tally.perform_in(3600, 1)
      Broken.perform_async
      wait_until { Sidekiq.redis { |redis| redis.get("tally") } == "1210" }
      wait_until { Sidekiq::DeadSet.new.size == 1 && Sidekiq::ProcessSet.new.size == 1 }
      stats = Sidekiq::Stats.new
      raise "wrong counts: #{stats.inspect}" unless [stats.enqueued, stats.scheduled_size] == [0, 1]
      puts "finished"
      Process.kill("TERM", Process.pid)
    end
  end
end
