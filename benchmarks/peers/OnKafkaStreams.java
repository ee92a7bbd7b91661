import java.io.File;
import java.io.IOException;
import java.io.UncheckedIOException;
import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.nio.charset.StandardCharsets;
import java.util.*;
import java.util.concurrent.CountDownLatch;
import java.util.concurrent.TimeUnit;
import org.apache.avro.Schema;
import org.apache.avro.SchemaNormalization;
import org.apache.avro.generic.GenericDatumReader;
import org.apache.avro.generic.GenericRecord;
import org.apache.avro.io.BinaryDecoder;
import org.apache.avro.io.DecoderFactory;
import org.apache.kafka.common.serialization.*;
import org.apache.kafka.streams.*;
import org.apache.kafka.streams.processor.api.*;
import org.apache.kafka.streams.processor.api.Record;
import org.apache.kafka.streams.state.*;

/** The core job on Kafka Streams: the Processor API, and a cached in-memory store with a changelog. */
public class OnKafkaStreams {
  static final List<String> RESOURCES = List.of("cpu", "mem");
  static final int WARM_UP_SECONDS = 15;
  static final Map<Long, GenericDatumReader<GenericRecord>> READERS = new HashMap<>();

  /** A job is its reservations and then its samples, by resource. */
  static class Worker {
    boolean frozen;
    long[] inUse = new long[2];
    Map<String, long[]> jobs = new HashMap<>();

    void book(long[] job, int sign) {
      for (int r = 0; r < 2 && !frozen; r++) inUse[r] += sign * Math.max(job[r], job[2 + r]);
    }

    void resum() {
      if (frozen) return;
      inUse = new long[2];
      for (long[] job : jobs.values()) book(job, 1);
    }

    byte[] save() {
      ByteBuffer out = ByteBuffer.allocate(17 + 64 * jobs.size());
      out.put((byte) (frozen ? 1 : 0)).putLong(inUse[0]).putLong(inUse[1]);
      jobs.forEach((id, job) -> {
        out.put((byte) id.length()).put(id.getBytes(StandardCharsets.ISO_8859_1));
        for (long amount : job) out.putLong(amount);
      });
      return Arrays.copyOf(out.array(), out.position());
    }

    static Worker load(byte[] saved) {
      Worker worker = new Worker();
      if (saved == null) return worker;
      ByteBuffer in = ByteBuffer.wrap(saved);
      worker.frozen = in.get() == 1;
      worker.inUse = new long[] {in.getLong(), in.getLong()};
      while (in.hasRemaining()) {
        byte[] id = new byte[in.get()];
        in.get(id);
        long[] job = {in.getLong(), in.getLong(), in.getLong(), in.getLong()};
        worker.jobs.put(new String(id, StandardCharsets.ISO_8859_1), job);
      }
      return worker;
    }
  }

  static long[] reserve(long[] job, GenericRecord stated) {
    ((Map<?, ?>) stated.get("reserved")).forEach((r, n) -> job[RESOURCES.indexOf(r.toString())] = (Long) n);
    return job;
  }

  static void fold(Worker worker, GenericRecord event) {
    switch (event.getSchema().getName()) {
      case "Rusage" -> ((Map<?, ?>) event.get("usage")).forEach((resource, samples) -> {
        int r = RESOURCES.indexOf(resource.toString());
        if (!worker.frozen) ((Map<?, ?>) samples).forEach((id, value) -> {
          long[] job = worker.jobs.get(id.toString());
          long sample = (Long) value;
          if (job == null || sample < 0 || sample >= 1L << 53) return;
          worker.inUse[r] += Math.max(job[r], sample) - Math.max(job[r], job[2 + r]);
          job[2 + r] = sample;
        });
      });
      case "JobStarted" -> {
        long[] job = reserve(new long[4], event);
        worker.jobs.put(event.get("job").toString(), job);
        worker.book(job, 1);
      }
      case "JobFinished" -> {
        long[] job = worker.jobs.remove(event.get("job").toString());
        if (job != null) worker.book(job, -1);
      }
      case "JobResized" -> {
        worker.jobs.computeIfPresent(event.get("job").toString(), (id, job) -> reserve(job, event));
        worker.resum();
      }
      case "WorkerStatus" -> {
        worker.frozen = Set.of("RECONCILING", "UNAVAIL").contains(event.get("status").toString());
        worker.resum();
      }
      case "Resync" -> {
        Map<String, long[]> jobs = new HashMap<>();
        for (Object item : (List<?>) event.get("jobs")) {
          String id = ((GenericRecord) item).get("job").toString();
          jobs.put(id, reserve(worker.jobs.getOrDefault(id, new long[4]), (GenericRecord) item));
        }
        worker.jobs = jobs;
        worker.resum();
      }
      default -> {}
    }
  }

  static boolean differs(Worker worker, GenericRecord report) {
    long[] figures = new long[2];
    ((Map<?, ?>) report.get("in_use")).forEach((r, n) -> figures[RESOURCES.indexOf(r.toString())] = (Long) n);
    return !Arrays.equals(figures, worker.inUse);
  }

  static class Run {
    final Map<String, long[]> pools = new HashMap<>();
    final CountDownLatch started = new CountDownLatch(1), done = new CountDownLatch(1);
    volatile long folded;
    long records, differing;
  }

  static class Fold implements Processor<String, byte[], Void, Void> {
    final Run run;
    KeyValueStore<String, byte[]> store;
    BinaryDecoder decoder;

    Fold(Run run) {
      this.run = run;
    }

    public void init(ProcessorContext<Void, Void> context) {
      store = context.getStateStore("workers");
    }

    public void process(Record<String, byte[]> record) {
      if (run.folded == 0) run.started.countDown();
      if (record.key() == null) resumAll();
      else {
        Worker worker = Worker.load(store.get(record.key()));
        GenericRecord event = decode(record.value());
        if (event.getSchema().getName().equals("PoolReported")) run.differing += differs(worker, event) ? 1 : 0;
        else {
          fold(worker, event);
          store.put(record.key(), worker.save());
          run.pools.put(record.key(), worker.inUse);
        }
      }
      if (++run.folded == run.records) run.done.countDown();
    }

    void resumAll() {
      try (KeyValueIterator<String, byte[]> all = store.all()) {
        all.forEachRemaining(entry -> {
          Worker worker = Worker.load(entry.value);
          long[] before = worker.inUse;
          worker.resum();
          if (!Arrays.equals(before, worker.inUse)) store.put(entry.key, worker.save());
        });
      }
    }

    GenericRecord decode(byte[] value) {
      long fingerprint = ByteBuffer.wrap(value).order(ByteOrder.LITTLE_ENDIAN).getLong(2);
      decoder = DecoderFactory.get().binaryDecoder(value, 10, value.length - 10, decoder);
      try {
        return READERS.get(fingerprint).read(null, decoder);
      } catch (IOException error) {
        throw new UncheckedIOException(error);
      }
    }
  }

  /** Arguments: server, topic, partitions, records and seconds. */
  public static void main(String[] args) throws Exception {
    for (File file : new File(System.getProperty("schemas")).listFiles()) {
      Schema schema = new Schema.Parser().parse(file);
      READERS.put(SchemaNormalization.parsingFingerprint64(schema), new GenericDatumReader<>(schema));
    }
    for (boolean timed : List.of(false, true)) { // The first pass warms the JVM up.
      Run run = new Run();
      run.records = Long.parseLong(args[3]);
      Topology topology = new Topology()
          .addSource("events", new StringDeserializer(), new ByteArrayDeserializer(), args[1])
          .addProcessor("fold", () -> new Fold(run), "events")
          .addStateStore(
              Stores.keyValueStoreBuilder(Stores.inMemoryKeyValueStore("workers"), Serdes.String(), Serdes.ByteArray())
                  .withCachingEnabled(),
              "fold");
      Properties settings = new Properties();
      settings.put("application.id", "streams-" + UUID.randomUUID());
      settings.put("bootstrap.servers", args[0]);
      settings.put("state.dir", ".");
      settings.put("statestore.cache.max.bytes", 256 << 20);
      KafkaStreams streams = new KafkaStreams(topology, settings);
      streams.start();
      run.started.await();
      if (timed) System.out.println("started");
      boolean ended = run.done.await(timed ? Long.parseLong(args[4]) : WARM_UP_SECONDS, TimeUnit.SECONDS);
      if (!timed) {
        streams.close();
        continue;
      }
      System.out.println("folded " + run.folded);
      if (!ended) return;
      StringJoiner json = new StringJoiner(",", "{", "}");
      run.pools.forEach((name, n) -> json.add("\"%s\":{\"cpu\":%d,\"mem\":%d}".formatted(name, n[0], n[1])));
      System.out.println(json);
    }
  }
}
