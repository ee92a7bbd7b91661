import java.io.File;
import java.nio.ByteBuffer;
import java.util.Map;
import org.apache.avro.Schema;
import org.apache.avro.generic.GenericData;
import org.apache.avro.generic.GenericRecordBuilder;
import org.apache.avro.message.BinaryMessageEncoder;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.serialization.ByteBufferSerializer;
import org.apache.kafka.common.serialization.StringSerializer;

/** Arguments: the broker, the events topic, and job_started.avsc. Starts a job on 20 workers. */
public class StartJobs {
  public static void main(String[] args) throws Exception {
    Schema schema = new Schema.Parser().parse(new File(args[2]));
    var encoder = new BinaryMessageEncoder<GenericData.Record>(GenericData.get(), schema);
    Map<String, Object> settings = Map.of("bootstrap.servers", args[0], "compression.type", "zstd");
    try (var producer = new KafkaProducer<>(settings, new StringSerializer(), new ByteBufferSerializer())) {
      for (int n = 0; n < 20; n++) {
        String worker = "n" + n;
        ByteBuffer value = encoder.encode(new GenericRecordBuilder(schema)
            .set("at", System.currentTimeMillis() * 1000)
            .set("worker", worker)
            .set("job", "a")
            .set("reserved", Map.of("cpu", 2L))
            .build());
        producer.send(new ProducerRecord<>(args[1], worker, value)).get();
      }
    }
  }
}
